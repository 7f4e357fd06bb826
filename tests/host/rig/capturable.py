"""Decode steps that a real CUDA graph can hold: no value is read on the CPU, and no shape depends on one."""

import torch
import torch.nn.functional as F

from .kernel import fused


@fused
def attend(q, cache, tables, positions, scale):
    """`q` is [sequences, tokens, heads, dim]. Reads every page, and masks what follows each token."""
    k, v = cache[tables].float().permute(2, 0, 4, 1, 3, 5).flatten(3, 4)
    visible = torch.arange(k.shape[2], device=q.device) <= positions[:, None, :, None]
    return F.scaled_dot_product_attention(
        q.transpose(1, 2), k, v, attn_mask=visible, scale=scale, enable_gqa=True
    ).transpose(1, 2)


@fused
def _convolve(x, windows, weight, bias, silu):
    history = torch.cat([windows, x], dim=2)
    taps = (history[..., i : i + x.shape[2]].float() * weight[:, i, None] for i in range(weight.shape[1]))
    y = sum(taps) if bias is None else sum(taps) + bias[:, None]
    return F.silu(y) if silu else y, history[..., x.shape[2] :]


def update_convolution(x, states, weight, bias, silu, slots, pad_slot):
    """In place. Padding rows come last, and repeat the first row's write, so that they change nothing."""
    rows = torch.arange(len(slots), device=slots.device).masked_fill(slots == pad_slot, 0)
    slots = slots[rows].long()
    y, windows = _convolve(x[rows], states[slots], weight, bias, silu)
    states[slots] = windows
    x.copy_(y)


def experts(x, chosen, shares, w1, w2):
    """Unquantized, as two grouped products. torch has a kernel for those in BF16, on SM90 and SM100."""
    by_expert, order = chosen.flatten().sort()
    every_expert = torch.arange(len(w1), dtype=chosen.dtype, device=chosen.device)
    ends = torch.searchsorted(by_expert, every_expert, right=True, out_int32=True)
    rows = order // chosen.shape[1]
    up, gate = F.grouped_mm(x[rows], w1.transpose(1, 2), offs=ends).chunk(2, dim=1)
    y = F.grouped_mm(F.silu(gate) * up, w2.transpose(1, 2), offs=ends) * shares.flatten()[order, None]
    return y.new_zeros(x.shape).index_add_(0, rows, y)
