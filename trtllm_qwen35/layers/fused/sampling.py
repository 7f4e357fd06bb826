"""Sampling in three launches, with no sort. `sampling/logits.py` states the same arithmetic in torch.

The first launch notes the largest logit of each group of tokens. A greedy row needs only those. The k
likeliest tokens lie in the k groups with the largest maxima, so a row with `top_k` reads only those groups
again. Each row decides this on the GPU, so one CUDA graph serves every request.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..sampling_tables import Tables
from . import MOST_REGISTERS

_GROUP, _TILE_GROUPS = 128, 32


@triton.jit
def _adjust_kernel(
    adjusted: tl.tensor, maxima: tl.tensor, logits: tl.tensor, drafts: tl.tensor, masks: tl.tensor,
    slots: tl.tensor, settings: tl.tensor, bias: tl.tensor, counts: tl.tensor, in_prompt: tl.tensor,
    reply_stride: tl.tensor, position_stride: tl.tensor, drafts_stride: tl.tensor,
    VOCAB: tl.constexpr, POSITIONS: tl.constexpr, GROUPS: tl.constexpr, GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    reply, position = row // POSITIONS, row % POSITIONS
    group = tl.program_id(1) * TILE + tl.arange(0, TILE)
    token = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    exists, slot = token < VOCAB, tl.load(slots + reply).to(tl.int64)
    row_logits = logits + reply * reply_stride + position * position_stride
    x = tl.load(row_logits + token, exists, other=0).to(tl.float32)
    x += tl.load(bias + slot * VOCAB + token, exists, other=0)
    repetition = tl.load(settings + slot * 7 + 4)
    presence, frequency = tl.load(settings + slot * 7 + 5), tl.load(settings + slot * 7 + 6)
    if (repetition != 1) | (presence != 0) | (frequency != 0):
        count = tl.load(counts + slot * VOCAB + token, exists, other=0)
        for earlier in tl.static_range(POSITIONS - 1):
            draft = tl.load(drafts + reply * drafts_stride + earlier)
            count += ((token == draft) & (earlier < position)).to(tl.int32)
        was_seen = (count > 0) | (tl.load(in_prompt + slot * VOCAB + token, exists, other=0) != 0)
        x = tl.where(was_seen, tl.where(x > 0, x / repetition, x * repetition), x)
        x = x - frequency * count - tl.where(count > 0, presence, 0.0)
    is_allowed = exists & (x == x)
    if masks is not None:
        words = tl.load(masks + row * ((VOCAB + 31) // 32) + token // 32, exists, other=0)
        is_allowed = is_allowed & (((words >> (token % 32)) & 1) != 0)
    x = tl.where(is_allowed, x, float("-inf"))
    tl.store(adjusted + row * GROUPS * GROUP + token, x)
    tl.store(maxima + row * GROUPS + group, tl.max(x, 1))


def adjust(
    logits: Tensor, tables: Tables, slots: Tensor, drafts: Tensor, masks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the logits after bias, penalties and masks, padded to whole tiles, and each group's maximum."""
    (replies, positions, _), vocab_size = logits.shape, tables.bias.shape[1]
    tiles = triton.cdiv(vocab_size, _GROUP * _TILE_GROUPS)
    maxima = logits.new_empty(replies, positions, tiles * _TILE_GROUPS, dtype=torch.float32)
    adjusted = maxima.new_empty(replies, positions, tiles * _TILE_GROUPS * _GROUP)
    _adjust_kernel[replies * positions, tiles](
        adjusted, maxima, logits, drafts if positions > 1 else None, masks, slots, tables.settings,
        *tables[3:], *logits.stride()[:2], drafts.stride(0),
        VOCAB=vocab_size, POSITIONS=positions, GROUPS=tiles * _TILE_GROUPS, GROUP=_GROUP, TILE=_TILE_GROUPS,
        num_warps=8,
    )  # fmt: skip
    return adjusted, maxima


@triton.jit
def _tile(
    values: tl.tensor, listed: tl.tensor, count: tl.tensor, start: tl.tensor,
    GROUP: tl.constexpr, TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Returns some of the listed groups' values, and their tokens."""
    place = start + tl.arange(0, TILE)
    token = tl.load(listed + place, place < count, other=0)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return tl.load(values + token, (place < count)[:, None], other=float("-inf")), token


@triton.jit
def _weigh(
    values: tl.tensor, listed: tl.tensor, count: tl.tensor, level: tl.tensor, largest: tl.tensor,
    temperature: tl.tensor,
    BY_MASS: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Returns the count or mass of the values from `level` up, their minimum, and the next value below."""
    weight, above = tl.zeros([], tl.float32), tl.full([], float("inf"), tl.float32)
    below = -above
    for start in range(0, count, TILE):
        x, _ = _tile(values, listed, count, start, GROUP, TILE)
        is_above = x >= level
        weights = tl.exp((x - largest) / temperature) if BY_MASS else 1.0
        weight += tl.sum(tl.where(is_above, weights, 0.0))
        above = tl.minimum(above, tl.min(tl.where(is_above, x, float("inf"))))
        below = tl.maximum(below, tl.max(tl.where(is_above, float("-inf"), x)))
    return weight, above, below


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    middle = low / 2 + high / 2
    return tl.where(middle > low, middle, high)


@triton.jit
def _floor(
    values: tl.tensor, listed: tl.tensor, count: tl.tensor, wanted: tl.tensor, low: tl.tensor,
    largest: tl.tensor, temperature: tl.tensor,
    BY_MASS: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Bisects from `low` for the highest threshold that keeps a count or mass of at least `wanted`."""
    high = largest
    while low < high:
        weight, above, below = _weigh(
            values, listed, count, _middle(low, high), largest, temperature, BY_MASS, GROUP, TILE
        )
        low, high = tl.where(weight >= wanted, above, low), tl.where(weight >= wanted, high, below)
    return low


@triton.jit
def _kth_maximum(maxima: tl.tensor, k: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    while low < high:
        is_above = maxima >= _middle(low, high)
        has_enough = tl.sum(is_above.to(tl.float32), 0) >= k
        low = tl.where(has_enough, tl.min(tl.where(is_above, maxima, float("inf")), 0), low)
        high = tl.where(has_enough, high, tl.max(tl.where(is_above, float("-inf"), maxima), 0))
    return low


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * tl.full([], 0x85EBCA6B, tl.uint32)
    bits = (bits ^ (bits >> 13)) * tl.full([], 0xC2B2AE35, tl.uint32)
    return bits ^ (bits >> 16)


@triton.jit
def _gumbel_noise(stream: tl.tensor, token: tl.tensor) -> tl.tensor:
    bits = _mix(stream + token.to(tl.uint32) * tl.full([], 0x9E3779B9, tl.uint32)) & 0x7FFFFFFF
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))  # 1 - u would round a small u away.
    return -tl.log(tl.where(u < 0.03, series, -tl.log(1 - u)))


@triton.jit
def _choose_kernel(
    tokens: tl.tensor, lists: tl.tensor, adjusted: tl.tensor, maxima: tl.tensor, slots: tl.tensor,
    settings: tl.tensor, seeds: tl.tensor, lengths: tl.tensor,
    VOCAB: tl.constexpr, POSITIONS: tl.constexpr, GROUPS: tl.constexpr, GROUP_BLOCK: tl.constexpr,
    GROUP: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row // POSITIONS)
    values, listed = adjusted + row * GROUPS * GROUP, lists + row * GROUPS
    group = tl.arange(0, GROUP_BLOCK)
    group_maxima = tl.load(maxima + row * GROUPS + group, group < GROUPS, other=float("-inf"))
    largest, best_group = tl.max(group_maxima, 0), tl.argmax(group_maxima, 0)
    best = best_group * GROUP + tl.argmax(tl.load(values + best_group * GROUP + tl.arange(0, GROUP)), 0)
    temperature = tl.load(settings + slot * 7)
    if (temperature > 0) & (tl.abs(largest) < float("inf")):
        top_k, top_p = tl.load(settings + slot * 7 + 1), tl.load(settings + slot * 7 + 2)
        floor = tl.full([], -3e38, tl.float32)
        if top_k < VOCAB:
            floor = _kth_maximum(group_maxima, top_k, floor, largest)
        is_listed = group_maxima >= floor
        count = tl.sum(is_listed.to(tl.int32), 0)
        tl.store(listed + tl.cumsum(is_listed.to(tl.int32), 0) - 1, group, is_listed)
        tl.debug_barrier()
        if top_k < VOCAB:
            floor = _floor(values, listed, count, top_k, floor, largest, temperature, False, GROUP, TILE)
        if top_p < 1:
            total, floor, _ = _weigh(values, listed, count, floor, largest, temperature, True, GROUP, TILE)
            floor = _floor(
                values, listed, count, top_p * total, floor, largest, temperature, True, GROUP, TILE
            )
        least_scaled = tl.log(tl.load(settings + slot * 7 + 3))
        length = tl.load(lengths + slot) + (row % POSITIONS).to(tl.int32)
        stream = _mix(tl.load(seeds + slot).to(tl.uint32, bitcast=True) + _mix(length.to(tl.uint32)))
        best_score = tl.full([], float("-inf"), tl.float32)
        for start in range(0, count, TILE):
            x, token = _tile(values, listed, count, start, GROUP, TILE)
            scaled = (x - largest) / temperature
            is_kept = (x >= floor) & (scaled >= least_scaled)
            scores = tl.where(is_kept, scaled + _gumbel_noise(stream, token), float("-inf"))
            score = tl.max(scores)
            best = tl.where(score > best_score, tl.min(tl.where(scores == score, token, VOCAB)), best)
            best_score = tl.maximum(score, best_score)
    tl.store(tokens + row, best)


def choose(adjusted: Tensor, maxima: Tensor, tables: Tables, slots: Tensor) -> Tensor:
    """Returns each row's token, `[replies, positions]`."""
    replies, positions, groups = maxima.shape
    tokens = maxima.new_empty(replies, positions, dtype=torch.int32)
    lists = torch.empty_like(maxima, dtype=torch.int32)
    _choose_kernel[(replies * positions,)](
        tokens, lists, adjusted, maxima, slots, *tables[:3],
        VOCAB=tables.bias.shape[1], POSITIONS=positions, GROUPS=groups,
        GROUP_BLOCK=triton.next_power_of_2(groups), GROUP=_GROUP, TILE=_TILE_GROUPS, num_warps=8,
        maxnreg=MOST_REGISTERS,
    )  # fmt: skip
    return tokens


@triton.jit
def _accept_kernel(
    kept: tl.tensor, tokens: tl.tensor, drafts: tl.tensor, slots: tl.tensor, lengths: tl.tensor,
    counts: tl.tensor, drafts_stride: tl.tensor,
    VOCAB: tl.constexpr, POSITIONS: tl.constexpr,
) -> None:  # fmt: skip
    reply = tl.program_id(0)
    slot, count = tl.load(slots + reply).to(tl.int64), tl.full([], 1, tl.int32)
    for position in tl.static_range(POSITIONS):
        token = tl.load(tokens + reply * POSITIONS + position)
        tl.atomic_add(counts + slot * VOCAB + token, 1, position < count)
        if position + 1 < POSITIONS:
            is_right = token == tl.load(drafts + reply * drafts_stride + position)
            count += (is_right & (position < count)).to(tl.int32)
    tl.atomic_add(lengths + slot, count)
    tl.store(kept + reply, count)


def accept(tokens: Tensor, tables: Tables, slots: Tensor, drafts: Tensor) -> Tensor:
    """Returns how many of its tokens each reply keeps, and counts those in the tables."""
    (replies, positions), kept = tokens.shape, tokens.new_empty(len(tokens))
    _accept_kernel[(replies,)](
        kept, tokens, drafts if positions > 1 else None, slots, tables.lengths, tables.counts,
        drafts.stride(0),
        VOCAB=tables.bias.shape[1], POSITIONS=positions, num_warps=1,
    )  # fmt: skip
    return kept
