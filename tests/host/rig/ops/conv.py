"""The depthwise causal convolution of state-space layers. Both ops work in place."""

import itertools

import torch
import torch.nn.functional as F

from .. import capturable
from ..config import settings
from ..kernel import FLOATS, require, require_dtype, require_input
from .registry import native


def _check(x, weight, bias, states, channels):
    require_dtype("x", x, *FLOATS)
    require_dtype("weight", weight, x.dtype)
    require(weight.dim() == 2 and weight.shape[0] == channels, f"weight must be [{channels}, width]")
    require(2 <= weight.shape[1] <= 4, "width must be 2 to 4")
    if bias is not None:
        require_input("bias", bias, weight.dtype)
    require_dtype("states", states, x.dtype)
    require(states.shape[1:] == (channels, weight.shape[1] - 1), "states must be [slots, dim, width - 1]")


def _convolve(x, state, weight, bias, silu):
    """Overwrite x [dim, tokens] with its convolution, and the state with the latest inputs."""
    history = torch.cat([state, x], dim=1)
    y = (history.float().unfold(1, weight.shape[1], 1) * weight.float()[:, None]).sum(-1)
    if bias is not None:
        y += bias.float()[:, None]
    state.copy_(history[:, -state.shape[1] :])
    x.copy_(F.silu(y) if silu else y)


@native(
    "(Tensor(a!) x, Tensor weight, Tensor? bias, Tensor(b!)? states, Tensor? starts, Tensor? slots,"
    " Tensor? has_initial_state, bool silu, int pad_slot) -> ()"
)
def causal_conv1d_fwd(x, weight, bias, states, starts, slots, has_initial_state, silu, pad_slot):
    if any(argument is None for argument in (states, starts, slots, has_initial_state)):
        raise NotImplementedError("the rig has only the packed, cached form of causal_conv1d_fwd")
    require(x.dim() == 2 and 1 in (x.stride(1), x.shape[1]), "x must be [dim, tokens], with tokens adjacent")
    _check(x, weight, bias, states, x.shape[0])
    require_input("query_start_loc", starts, torch.int32)
    require_input("cache_indices", slots, torch.int32)
    require_input("has_initial_state", has_initial_state, torch.bool)
    require(len(slots) == len(has_initial_state) == len(starts) - 1, "each sequence needs one slot and flag")
    spans = itertools.pairwise(starts.tolist())
    for (start, end), slot, resumed in zip(spans, slots.tolist(), has_initial_state.tolist(), strict=True):
        if slot == pad_slot:
            continue
        if not resumed:
            states[slot] = 0
        _convolve(x[:, start:end], states[slot], weight, bias, silu)


@native(
    "(Tensor(a!) x, Tensor(b!) states, Tensor weight, Tensor? bias, bool silu, Tensor? cache_seqlens,"
    " Tensor? slots, int pad_slot) -> ()"
)
def causal_conv1d_update(x, states, weight, bias, silu, cache_seqlens, slots, pad_slot):
    if cache_seqlens is not None:
        raise NotImplementedError("the rig has no circular convolution state")
    require(x.dim() == 3, "x must be [batch, dim, tokens]")
    _check(x, weight, bias, states, x.shape[1])
    if slots is None:
        slots = torch.arange(len(states), dtype=torch.int32)
    require_input("conv_state_indices", slots, torch.int32)
    require(len(slots) == len(x), "each sequence needs one slot")
    if settings.capturable:
        capturable.update_convolution(x, states, weight, bias, silu, slots, pad_slot)
        return
    for row, slot in zip(x, slots.tolist(), strict=True):
        if slot != pad_slot:
            _convolve(row, states[slot], weight, bias, silu)
