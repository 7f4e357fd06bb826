"""The work around a gated attention kernel.

A row of `projected` has each head's query and then its gate, then the keys, then the values.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional


class AttentionWeights(NamedTuple):
    query_norm: Tensor
    key_norm: Tensor
    eps: float
    cos_sin: Tensor
    """`[positions, 2, frequencies]`."""
    axes: Tensor | None
    """With mRoPE, the row of `positions` that each frequency follows."""


@triton.jit(do_not_specialize=["axis_stride"])
def _prepare_kernel(
    outputs: tl.tensor, projected: tl.tensor, positions: tl.tensor, query_norm: tl.tensor,
    key_norm: tl.tensor, cos_sin: tl.tensor, axes: tl.tensor, row_stride: tl.tensor, axis_stride: tl.tensor,
    token_stride: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, FREQUENCIES: tl.constexpr,
) -> None:  # fmt: skip
    token, head, d = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, DIM)
    source = projected + token * row_stride + tl.where(head < HEADS, 2 * head, HEADS + head) * DIM
    x = tl.load(source + d).to(tl.float32)
    if head < HEADS + KV_HEADS:
        # RoPE rotates each channel together with the one that is `FREQUENCIES` away.
        turns, frequency = d < 2 * FREQUENCIES, d % FREQUENCIES
        partner = tl.where(d < FREQUENCIES, d + FREQUENCIES, frequency)
        scale = tl.rsqrt(tl.sum(x * x, 0) / DIM + eps)
        own_weight = tl.where(head < HEADS, tl.load(query_norm + d), tl.load(key_norm + d))
        other_weight = tl.where(head < HEADS, tl.load(query_norm + partner), tl.load(key_norm + partner))
        x = x * scale * (1 + own_weight.to(tl.float32))
        other = tl.load(source + partner).to(tl.float32) * scale * (1 + other_weight.to(tl.float32))
        if axes is None:
            position = tl.load(positions + token * token_stride)
        else:
            position = tl.load(positions + tl.load(axes + frequency) * axis_stride + token * token_stride)
        angles = cos_sin + position.to(tl.int64) * 2 * FREQUENCIES + frequency
        cos, sin = tl.load(angles), tl.load(angles + FREQUENCIES)
        x = tl.where(turns, x * cos + tl.where(d < FREQUENCIES, -other, other) * sin, x)
    tl.store(outputs + (token * (HEADS + 2 * KV_HEADS) + head) * DIM + d, x)


def prepare_attention(projected: Tensor, positions: Tensor, heads: int, weights: AttentionWeights) -> Tensor:
    """Returns each token's queries, keys and values, normed and rotated. `positions` is `[axes, tokens]`."""
    dim = len(weights.query_norm)
    kv_heads = projected.shape[1] // dim // 2 - heads
    outputs = projected.new_empty(len(projected), (heads + 2 * kv_heads) * dim)
    _prepare_kernel[len(projected), heads + 2 * kv_heads](
        outputs, projected, positions, weights.query_norm, weights.key_norm, weights.cos_sin, weights.axes,
        projected.stride(0), *positions.stride(), weights.eps,
        HEADS=heads, KV_HEADS=kv_heads, DIM=dim, FREQUENCIES=weights.cos_sin.shape[2], num_warps=1,
    )  # fmt: skip
    return outputs


@triton.jit
def _gate_kernel(
    outputs: tl.tensor, attended: tl.tensor, projected: tl.tensor, attended_stride: tl.tensor,
    row_stride: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    token, head, d = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, DIM)
    gate = tl.load(projected + token * row_stride + (2 * head + 1) * DIM + d).to(tl.float32)
    x = tl.load(attended + token * attended_stride + head * DIM + d).to(tl.float32)
    tl.store(outputs + (token * HEADS + head) * DIM + d, x * tl.sigmoid(gate))


def gate_attention(attended: Tensor, projected: Tensor, heads: int) -> Tensor:
    outputs = attended.new_empty(attended.shape)
    _gate_kernel[len(attended), heads](
        outputs, attended, projected, attended.stride(0), projected.stride(0),
        HEADS=heads, DIM=attended.shape[1] // heads, num_warps=1,
    )  # fmt: skip
    return outputs


def plain_prepare_attention(
    projected: Tensor, positions: Tensor, heads: int, weights: AttentionWeights
) -> Tensor:
    dim, frequencies = len(weights.query_norm), weights.cos_sin.shape[2]
    by_head = projected.float().unflatten(1, (-1, dim))
    queries, (keys, values) = by_head[:, : 2 * heads : 2], by_head[:, 2 * heads :].chunk(2, dim=1)
    by_frequency = positions[:1].expand(frequencies, -1) if weights.axes is None else positions[weights.axes]
    cos, sin = (table.gather(0, by_frequency.T.long())[:, None] for table in weights.cos_sin.unbind(1))
    rotated = []
    for x, weight in ((queries, weights.query_norm), (keys, weights.key_norm)):
        normed = functional.rms_norm(x, [dim], 1 + weight.float(), weights.eps)
        first, second, rest = normed.tensor_split((frequencies, 2 * frequencies), dim=2)
        rotated.append(torch.cat((first * cos - second * sin, second * cos + first * sin, rest), dim=2))
    return torch.cat((*rotated, values), dim=1).flatten(1).to(projected.dtype)


def plain_gate_attention(attended: Tensor, projected: Tensor, heads: int) -> Tensor:
    gates = projected[:, : 2 * attended.shape[1]].unflatten(1, (heads, 2, -1))[:, :, 1].flatten(1)
    return (attended.float() * gates.float().sigmoid()).to(attended.dtype)
