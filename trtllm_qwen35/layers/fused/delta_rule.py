"""A gated-delta layer's decode, from its projections' outputs to `out_proj`'s input.

For each key head, a row of `qkvz` has its query, its key, and its value heads' values and then their gates.
A row of `ba` has those heads' `b` and then their `a`. Each sequence has the same number of tokens. One with a
negative slot pads a CUDA graph: it starts from zero, and writes no state.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from ...planning.state import StateSpec
from . import MOST_REGISTERS

_CHANNEL_BLOCK, _COMMIT_COLUMNS = 256, 32
# The norm needs a whole head in one program. Its 128 x 128 values fit the registers of this many warps.
_STATE_WARPS = 8


class DeltaWeights(NamedTuple):
    conv: Tensor
    A_log: Tensor
    dt_bias: Tensor
    norm: Tensor
    eps: float


class Updates(NamedTuple):
    """What drafted tokens would write to the state. The leading axes are `[sequences, tokens]`.

    A step that is given these buffers fills them and leaves the state alone. For `commit` they have a further
    leading axis, for the layers.
    """

    inputs: Tensor
    keys: Tensor
    values: Tensor
    g: Tensor
    beta: Tensor
    slots: Tensor
    """`[sequences]`, the same for every layer."""


def _sizes(spec: StateSpec) -> dict[str, int]:
    heads = {"KEY_HEADS": spec.key_heads, "RATIO": spec.value_heads // spec.key_heads}
    return heads | {"K": spec.key_dim, "V": spec.value_dim}


@triton.jit
def _shift_window(
    window: tl.tensor, inputs: tl.tensor, input_stride: tl.tensor, count: tl.tensor, is_written: tl.tensor,
    WIDTH: tl.constexpr, TAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Moves each channel's window on by `count` of its inputs."""
    taps = tl.arange(0, TAPS)[None, :]
    mask, source = is_written[:, None] & (taps < WIDTH), taps + count
    old = tl.load(window[:, None] + source, mask & (source < WIDTH), other=0)
    new = tl.load(inputs[:, None] + (source - WIDTH) * input_stride, mask & (source >= WIDTH), other=0)
    tl.debug_barrier()
    tl.store(window[:, None] + taps, tl.where(source < WIDTH, old, new), mask)


@triton.jit
def _convolve_kernel(
    outputs: tl.tensor, qkvz: tl.tensor, weight: tl.tensor, windows: tl.tensor, slots: tl.tensor,
    kept_inputs: tl.tensor, qkvz_stride: tl.tensor, slot_stride: tl.tensor,
    KEY_HEADS: tl.constexpr, RATIO: tl.constexpr, K: tl.constexpr, V: tl.constexpr, WIDTH: tl.constexpr,
    TAPS: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    KEYS: tl.constexpr = KEY_HEADS * K
    CHANNELS: tl.constexpr = 2 * KEYS + KEY_HEADS * RATIO * V
    PER_HEAD: tl.constexpr = 2 * K + 2 * RATIO * V
    sequence = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    exists = channel < CHANNELS
    # The channels are all the queries, then all the keys, then all the values.
    value = tl.maximum(channel - 2 * KEYS, 0)
    column = tl.where(
        channel < 2 * KEYS,
        channel % KEYS // K * PER_HEAD + channel // KEYS * K + channel % K,
        value // (RATIO * V) * PER_HEAD + 2 * K + value % (RATIO * V),
    )
    slot = tl.load(slots + sequence).to(tl.int64)
    has_window = exists & (slot >= 0)
    window = windows + slot * slot_stride + channel * WIDTH
    inputs = qkvz + sequence * TOKENS * qkvz_stride + column
    for token in tl.static_range(TOKENS):
        total = tl.zeros([BLOCK], tl.float32)
        for tap in tl.static_range(WIDTH + 1):
            if token + tap < WIDTH:
                x = tl.load(window + token + tap, has_window, other=0)
            else:
                x = tl.load(inputs + (token + tap - WIDTH) * qkvz_stride, exists, other=0)
            tap_weight = tl.load(weight + channel * (WIDTH + 1) + tap, exists, other=0)
            total += x.to(tl.float32) * tap_weight.to(tl.float32)
        place = (sequence * TOKENS + token) * CHANNELS + channel
        tl.store(outputs + place, total * tl.sigmoid(total), exists)
        if kept_inputs is not None:
            tl.store(kept_inputs + place, tl.load(inputs + token * qkvz_stride, exists), exists)
    if kept_inputs is None:
        _shift_window(window, inputs, qkvz_stride, TOKENS, has_window, WIDTH, TAPS)


def convolve(
    spec: StateSpec, qkvz: Tensor, weight: Tensor, windows: Tensor, slots: Tensor, updates: Updates | None
) -> Tensor:
    """Returns the queries, keys and values after the convolution: `[tokens, channels]`."""
    channels, width = spec.conv_shape
    outputs = qkvz.new_empty(len(qkvz), channels)
    _convolve_kernel[len(slots), triton.cdiv(channels, _CHANNEL_BLOCK)](
        outputs, qkvz, weight, windows, slots, updates and updates.inputs, qkvz.stride(0), windows.stride(0),
        WIDTH=width, TAPS=triton.next_power_of_2(width), TOKENS=len(qkvz) // len(slots), BLOCK=_CHANNEL_BLOCK,
        **_sizes(spec),
    )  # fmt: skip
    return outputs


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 0) + 1e-6)


@triton.jit
def _advance(state: tl.tensor, key: tl.tensor, value: tl.tensor, g: tl.tensor, beta: tl.tensor) -> tl.tensor:
    key = _unit(key.to(tl.float32))[:, None]
    state = state * tl.exp(g)
    return state + key * (beta * (value.to(tl.float32) - tl.sum(state * key, 0)))[None, :]


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Softplus, with a series for small `e`: `log(1 + e)` would lose it, and it sets a slow head's decay."""
    e = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0) + tl.where(e < 0.01, e * (1 - e * (0.5 - e * (1 / 3 - e / 4))), tl.log(1 + e))


@triton.jit
def _delta_rule_kernel(
    outputs: tl.tensor, convolved: tl.tensor, qkvz: tl.tensor, ba: tl.tensor, A_log: tl.tensor,
    dt_bias: tl.tensor, norm: tl.tensor, states: tl.tensor, slots: tl.tensor, kept_keys: tl.tensor,
    kept_values: tl.tensor, kept_g: tl.tensor, kept_beta: tl.tensor, kept_slots: tl.tensor,
    qkvz_stride: tl.tensor, ba_stride: tl.tensor, slot_stride: tl.tensor, eps: tl.tensor,
    KEY_HEADS: tl.constexpr, RATIO: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    HEADS: tl.constexpr = KEY_HEADS * RATIO
    sequence, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    key_head, member = head // RATIO, head % RATIO
    k, v = tl.arange(0, K), tl.arange(0, V)
    slot = tl.load(slots + sequence).to(tl.int64)
    place = states + slot * slot_stride + head * K * V + k[:, None] * V + v[None, :]
    state = tl.load(place, slot >= 0, other=0).to(tl.float32)
    rate, bias = tl.exp(tl.load(A_log + head).to(tl.float32)), tl.load(dt_bias + head).to(tl.float32)
    for token in range(TOKENS):
        row = sequence * TOKENS + token
        channels = convolved + row * (2 * KEY_HEADS * K + HEADS * V)
        query = tl.load(channels + key_head * K + k).to(tl.float32)
        key = tl.load(channels + (KEY_HEADS + key_head) * K + k)
        value = tl.load(channels + 2 * KEY_HEADS * K + head * V + v)
        gates = ba + row * ba_stride + 2 * RATIO * key_head + member
        beta = tl.sigmoid(tl.load(gates).to(tl.float32))
        g = -rate * _softplus(tl.load(gates + RATIO).to(tl.float32) + bias)
        state = _advance(state, key, value, g, beta)
        y = tl.sum(state * (_unit(query) * K**-0.5)[:, None], 0)
        y = y * tl.rsqrt(tl.sum(y * y, 0) / V + eps) * tl.load(norm + v).to(tl.float32)
        z_column = key_head * (2 * K + 2 * RATIO * V) + 2 * K + (RATIO + member) * V
        z = tl.load(qkvz + row * qkvz_stride + z_column + v).to(tl.float32)
        tl.store(outputs + (row * HEADS + head) * V + v, y * z * tl.sigmoid(z))
        if kept_keys is not None:
            tl.store(kept_keys + (row * KEY_HEADS + key_head) * K + k, key, member == 0)
            tl.store(kept_values + (row * HEADS + head) * V + v, value)
            tl.store(kept_g + row * HEADS + head, g)
            tl.store(kept_beta + row * HEADS + head, beta)
    if kept_keys is None:
        tl.store(place, state, slot >= 0)
    else:
        tl.store(kept_slots + sequence, slot, head == 0)


def delta_rule(
    spec: StateSpec,
    convolved: Tensor,
    qkvz: Tensor,
    ba: Tensor,
    weights: DeltaWeights,
    states: Tensor,
    slots: Tensor,
    updates: Updates | None,
) -> Tensor:
    """Returns the heads' outputs after the gated norm. The state is read once, and written at most once."""
    outputs = qkvz.new_empty(len(qkvz), spec.value_heads * spec.value_dim)
    _delta_rule_kernel[len(slots), spec.value_heads](
        outputs, convolved, qkvz, ba, weights.A_log, weights.dt_bias, weights.norm, states, slots,
        *(updates[1:] if updates else [None] * 5), qkvz.stride(0), ba.stride(0), states.stride(0),
        weights.eps,
        TOKENS=len(qkvz) // len(slots), num_warps=_STATE_WARPS, maxnreg=MOST_REGISTERS, **_sizes(spec),
    )  # fmt: skip
    return outputs


@triton.jit
def _commit_kernel(
    windows: tl.tensor, states: tl.tensor, accepted: tl.tensor, inputs: tl.tensor, keys: tl.tensor,
    values: tl.tensor, g: tl.tensor, beta: tl.tensor, slots: tl.tensor, window_layer_stride: tl.tensor,
    window_slot_stride: tl.tensor, state_layer_stride: tl.tensor, state_slot_stride: tl.tensor,
    SEQUENCES: tl.constexpr, KEY_HEADS: tl.constexpr, RATIO: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    HEADS: tl.constexpr = KEY_HEADS * RATIO
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    sequence, part, layer = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    slot, count = tl.load(slots + sequence).to(tl.int64), tl.load(accepted + sequence).to(tl.int32)
    if slot >= 0:
        head, first_row = part // PARTS, (layer * SEQUENCES + sequence) * TOKENS
        k, v = tl.arange(0, K), part % PARTS * (V // PARTS) + tl.arange(0, V // PARTS)
        place = states + layer * state_layer_stride + slot * state_slot_stride + head * K * V
        state = tl.load(place + k[:, None] * V + v[None, :]).to(tl.float32)
        for token in range(count):
            row = first_row + token
            key = tl.load(keys + (row * KEY_HEADS + head // RATIO) * K + k)
            value = tl.load(values + (row * HEADS + head) * V + v)
            state = _advance(
                state, key, value, tl.load(g + row * HEADS + head), tl.load(beta + row * HEADS + head)
            )
        tl.store(place + k[:, None] * V + v[None, :], state)
        # Each program also takes a share of the convolution's channels.
        channel = part * BLOCK + tl.arange(0, BLOCK)
        window = windows + layer * window_layer_stride + slot * window_slot_stride + channel * WIDTH
        first_inputs = inputs + first_row * CHANNELS + channel
        _shift_window(window, first_inputs, CHANNELS, count, channel < CHANNELS, WIDTH, TAPS)


def commit(spec: StateSpec, windows: Tensor, states: Tensor, updates: Updates, accepted: Tensor) -> None:
    """Advances every layer's state over each sequence's first `accepted` tokens. Axis 0 is the layer."""
    (channels, width), (layers, sequences, tokens, _) = spec.conv_shape, updates.inputs.shape
    parts = triton.cdiv(spec.value_dim, _COMMIT_COLUMNS)
    _commit_kernel[len(accepted), spec.value_heads * parts, layers](
        windows, states, accepted, *updates, *windows.stride()[:2], *states.stride()[:2],
        SEQUENCES=sequences, WIDTH=width, TAPS=triton.next_power_of_2(width), TOKENS=tokens, PARTS=parts,
        maxnreg=MOST_REGISTERS,
        BLOCK=triton.next_power_of_2(triton.cdiv(channels, spec.value_heads * parts)), **_sizes(spec),
    )  # fmt: skip


def _by_key_head(spec: StateSpec, qkvz: Tensor) -> list[Tensor]:
    values = spec.value_heads // spec.key_heads * spec.value_dim
    parts = qkvz.unflatten(1, (spec.key_heads, -1)).split((spec.key_dim, spec.key_dim, values, values), dim=2)
    return [part.flatten(1) for part in parts]


def _of_slots(pool: Tensor, slots: Tensor) -> Tensor:
    rows = pool[slots.clamp_min(0).long()]
    return torch.where((slots >= 0).view(-1, *[1] * (rows.dim() - 1)), rows, 0)


def _write_slots(pool: Tensor, slots: Tensor, rows: Tensor) -> None:
    pool[slots[slots >= 0].long()] = rows[slots >= 0].to(pool.dtype)


def plain_convolve(
    spec: StateSpec, qkvz: Tensor, weight: Tensor, windows: Tensor, slots: Tensor, updates: Updates | None
) -> Tensor:
    inputs = torch.cat(_by_key_head(spec, qkvz)[:3], dim=1).unflatten(0, (len(slots), -1))
    history = torch.cat((_of_slots(windows, slots), inputs.transpose(1, 2)), dim=2)
    if updates:
        updates.inputs[: len(slots)] = inputs
    else:
        _write_slots(windows, slots, history[..., -spec.conv_width :])
    sums = (history.float().unfold(2, spec.conv_width + 1, 1) * weight[:, None].float()).sum(3)
    return functional.silu(sums).transpose(1, 2).flatten(0, 1).to(qkvz.dtype).contiguous()


def _plain_unit(x: Tensor, heads: int) -> Tensor:
    x = x.float().repeat_interleave(heads // x.shape[-2], dim=-2)
    return (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt())[..., None]


def _plain_advance(state: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    key, state = _plain_unit(key, value.shape[-2]), state * g.exp()[..., None, None]
    return state + key * (beta[..., None] * (value.float() - (state * key).sum(-2)))[..., None, :]


def plain_delta_rule(
    spec: StateSpec,
    convolved: Tensor,
    qkvz: Tensor,
    ba: Tensor,
    weights: DeltaWeights,
    states: Tensor,
    slots: Tensor,
    updates: Updates | None,
) -> Tensor:
    count, width = len(slots), spec.key_heads * spec.key_dim
    parts = convolved.unflatten(0, (count, -1)).tensor_split((width, 2 * width), dim=2)
    dims = spec.key_dim, spec.key_dim, spec.value_dim
    queries, keys, values = (part.unflatten(2, (-1, dim)) for part, dim in zip(parts, dims, strict=True))
    b, a = (
        half.reshape(values.shape[:3]) for half in ba.float().unflatten(1, (spec.key_heads, -1)).chunk(2, 2)
    )
    g, beta = -weights.A_log.exp() * functional.softplus(a + weights.dt_bias), b.sigmoid()
    state, outputs = _of_slots(states, slots).float(), []
    for query, *update in zip(*(x.unbind(1) for x in (queries, keys, values, g, beta)), strict=True):
        state = _plain_advance(state, *update)
        outputs.append((state * _plain_unit(query, spec.value_heads)).sum(-2) * spec.key_dim**-0.5)
    if updates:
        for kept, new in zip(updates[1:], (keys, values, g, beta, slots), strict=True):
            kept[:count] = new
    else:
        _write_slots(states, slots, state)
    normed = functional.rms_norm(torch.stack(outputs, 1), [spec.value_dim], weights.norm.float(), weights.eps)
    gates = _by_key_head(spec, qkvz)[3].float()
    return (normed.view(gates.shape) * functional.silu(gates)).to(qkvz.dtype)


def plain_commit(
    spec: StateSpec, windows: Tensor, states: Tensor, updates: Updates, accepted: Tensor
) -> None:
    for row, (slot, count) in enumerate(zip(updates.slots.tolist(), accepted.tolist(), strict=False)):
        if slot < 0:
            continue
        state = states[:, slot].float()
        for token in range(count):
            state = _plain_advance(state, *(kept[:, row, token] for kept in updates[1:-1]))
        states[:, slot] = state
        history = torch.cat((windows[:, slot], updates.inputs[:, row, :count].transpose(1, 2)), dim=2)
        windows[:, slot] = history[..., count:]
