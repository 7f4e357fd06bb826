"""The work around the routed experts' two grouped GEMMs, for a step of a few tokens."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

MOST_TOKENS = 64
"""Instead of a sort, each token's program routes every token again, which pays only for a few tokens."""
_BLOCK, _TOKEN_BLOCK = 512, 8


class Routing(NamedTuple):
    inputs: Tensor
    """A row for each choice of a local expert, grouped by expert. The rows after those are unwritten."""
    offsets: Tensor
    """The row at which each of the rank's experts starts, and then where the last one ends."""
    rows: Tensor
    """`[tokens, top_k]`: each choice's row, or -1 if another rank has that expert."""
    shares: Tensor
    """`[tokens, top_k]`: the softmax over the chosen experts."""


@triton.jit
def _scores(place: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Loads finite scores: a row that pads a CUDA graph may hold NaN, and must still choose real experts."""
    scores = tl.load(place, exists, other=0).to(tl.float32)
    return tl.where(exists, tl.where(scores > -1e30, tl.minimum(scores, 1e30), -1e30), float("-inf"))


@triton.jit(do_not_specialize=["tokens"])
def _route_kernel(
    inputs: tl.tensor, offsets: tl.tensor, rows: tl.tensor, shares: tl.tensor, x: tl.tensor,
    logits: tl.tensor, x_stride: tl.tensor, logits_stride: tl.tensor, tokens: tl.tensor,
    EXPERTS: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr, TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr, EXPERT_BLOCK: tl.constexpr, TOKEN_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, expert = tl.program_id(0), tl.arange(0, EXPERT_BLOCK)
    is_local = (expert >= FIRST) & (expert < FIRST + COUNT)
    counts, earlier = tl.zeros([EXPERT_BLOCK], tl.int32), tl.zeros([EXPERT_BLOCK], tl.int32)
    for start in range(0, tokens, TOKEN_BLOCK):
        others = start + tl.arange(0, TOKEN_BLOCK)[:, None]
        exists = (others < tokens) & (expert[None, :] < EXPERTS)
        block = _scores(logits + others * logits_stride + expert[None, :], exists)
        for _ in range(TOP_K):
            block = tl.where(expert[None, :] == tl.argmax(block, 1)[:, None], float("-inf"), block)
        chosen = (exists & is_local[None, :] & (block == float("-inf"))).to(tl.int32)
        counts += tl.sum(chosen, 0)
        earlier += tl.sum(tl.where(others < token, chosen, 0), 0)
    ends = tl.cumsum(counts, 0)
    if (token == 0) & (tl.program_id(1) == 0):
        tl.store(offsets, 0)
        tl.store(offsets + 1 + expert - FIRST, ends, is_local)

    row_of_expert = tl.where(is_local, ends - counts + earlier, -1)
    scores = _scores(logits + token * logits_stride + expert, expert < EXPERTS)
    exponentials = tl.exp(scores - tl.max(scores, 0))
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + token * x_stride + column, column < HIDDEN)
    choice_of_expert = tl.full([EXPERT_BLOCK], -1, tl.int32)
    for choice in range(TOP_K):
        is_best = expert == tl.argmax(scores, 0)
        row = tl.sum(tl.where(is_best, row_of_expert, 0), 0)
        tl.store(inputs + row * HIDDEN + column, values, (column < HIDDEN) & (row >= 0))
        scores = tl.where(is_best, float("-inf"), scores)
        choice_of_expert = tl.where(is_best, choice, choice_of_expert)
    if tl.program_id(1) == 0:
        is_chosen, place = choice_of_expert >= 0, token * TOP_K + choice_of_expert
        tl.store(rows + place, row_of_expert, is_chosen)
        tl.store(shares + place, exponentials / tl.sum(tl.where(is_chosen, exponentials, 0), 0), is_chosen)


def _empty_routing(x: Tensor, top_k: int, count: int) -> Routing:
    return Routing(
        x.new_empty(len(x) * top_k, x.shape[1]),
        x.new_empty(count + 1, dtype=torch.int64),
        x.new_empty(len(x), top_k, dtype=torch.int32),
        x.new_empty(len(x), top_k, dtype=torch.float32),
    )


def route(x: Tensor, logits: Tensor, top_k: int, first: int, count: int) -> Routing:
    """Groups the tokens by this rank's `count` experts from `first` on. Lower experts win ties."""
    routing, (tokens, experts) = _empty_routing(x, top_k, count), logits.shape
    block = min(triton.next_power_of_2(x.shape[1]), 4 * _BLOCK)
    _route_kernel[tokens, triton.cdiv(x.shape[1], block)](
        *routing, x, logits, x.stride(0), logits.stride(0), tokens,
        EXPERTS=experts, FIRST=first, COUNT=count, TOP_K=top_k, HIDDEN=x.shape[1],
        EXPERT_BLOCK=triton.next_power_of_2(experts), TOKEN_BLOCK=_TOKEN_BLOCK, BLOCK=block, num_warps=8,
    )  # fmt: skip
    return routing


@triton.jit
def _swiglu_kernel(
    outputs: tl.tensor, gate_up: tl.tensor, row_stride: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + row * row_stride + column, column < WIDTH).to(tl.float32)
    up = tl.load(gate_up + row * row_stride + WIDTH + column, column < WIDTH).to(tl.float32)
    tl.store(outputs + row * WIDTH + column, gate * tl.sigmoid(gate) * up, column < WIDTH)


def swiglu(gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    outputs = gate_up.new_empty(rows, width)
    _swiglu_kernel[rows, triton.cdiv(width, _BLOCK)](
        outputs, gate_up, gate_up.stride(0),
        WIDTH=width, BLOCK=_BLOCK,
    )  # fmt: skip
    return outputs


@triton.jit
def _combine_kernel(
    outputs: tl.tensor, routed: tl.tensor, rows: tl.tensor, shares: tl.tensor, shared: tl.tensor,
    shared_gate: tl.tensor, routed_stride: tl.tensor, shared_stride: tl.tensor, gate_stride: tl.tensor,
    TOP_K: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    exists = column < HIDDEN
    total = tl.load(shared + token * shared_stride + column, exists).to(tl.float32)
    total *= tl.sigmoid(tl.load(shared_gate + token * gate_stride).to(tl.float32))
    for choice in tl.static_range(TOP_K):
        row = tl.load(rows + token * TOP_K + choice)
        values = tl.load(routed + row * routed_stride + column, exists & (row >= 0), other=0)
        total += tl.load(shares + token * TOP_K + choice) * values.to(tl.float32)
    tl.store(outputs + token * HIDDEN + column, total, exists)


def combine(routed: Tensor, rows: Tensor, shares: Tensor, shared: Tensor, shared_gate: Tensor) -> Tensor:
    """Returns each token's weighted sum of this rank's experts, with the shared expert behind its gate."""
    outputs, (tokens, hidden) = shared.new_empty(shared.shape), shared.shape
    _combine_kernel[tokens, triton.cdiv(hidden, _BLOCK)](
        outputs, routed, rows, shares, shared, shared_gate, routed.stride(0), shared.stride(0),
        shared_gate.stride(0),
        TOP_K=rows.shape[1], HIDDEN=hidden, BLOCK=_BLOCK,
    )  # fmt: skip
    return outputs


def plain_route(x: Tensor, logits: Tensor, top_k: int, first: int, count: int) -> Routing:
    ordered = logits.float().nan_to_num(-1e30).clamp(-1e30, 1e30).sort(stable=True, descending=True)
    chosen = ordered.indices[:, :top_k].flatten() - first
    is_elsewhere = (chosen < 0) | (chosen >= count)
    by_expert, order = chosen.masked_fill(is_elsewhere, count).sort(stable=True)
    offsets = torch.searchsorted(by_expert, torch.arange(count + 1, device=x.device))
    rows = order.argsort().masked_fill(is_elsewhere, -1).view(-1, top_k).int()
    return Routing(x[order // top_k], offsets, rows, ordered.values[:, :top_k].softmax(1))


def plain_swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=1)
    return (functional.silu(gate) * up).to(gate_up.dtype)


def plain_combine(
    routed: Tensor, rows: Tensor, shares: Tensor, shared: Tensor, shared_gate: Tensor
) -> Tensor:
    chosen = torch.where(rows[..., None] >= 0, routed[rows.long()].float(), 0)
    total = (shares[..., None] * chosen).sum(1) + shared_gate.float().sigmoid() * shared.float()
    return total.to(shared.dtype)
