"""Torch stand-ins for the host's Triton kernels, which take seconds a token in the interpreter.

They replace the launch, not the host's function around it, and address memory as the kernels do: from a
pointer, by the strides they are told and no others. A caller's layout mistake therefore shows here too.
"""

import functools
import inspect
import itertools

import torch
import torch.nn.functional as F

from . import hooks, interpreter
from .config import settings
from .kernel import FLOATS, launch, require, require_dtype

_MODULES = "tensorrt_llm._torch.modules"


def _at(pointer, *shape, row_stride=None):
    strides = torch.empty(shape, device="meta").stride()
    return pointer.as_strided(shape, strides if row_stride is None else (row_stride, *strides[1:]))


def _decay(A_log, a, dt_bias, beta, threshold):
    heads = a.shape[-1]
    return -_at(A_log, heads).float().exp() * F.softplus(a.float() + _at(dt_bias, heads), beta, threshold)


def _delta_rule_in_blocks(q, k, v, g, beta, state):
    """The same, by a triangular solve for each 64 tokens. The host warms up with prompts of thousands."""
    outs = []
    for block in zip(*(x.transpose(0, 1).split(64, dim=1) for x in (q, k, v, g, beta)), strict=True):
        q, k, v, g, beta = block
        g, beta = g.cumsum(1)[..., None], beta[..., None]
        decay = (g - g.mT).tril().exp().tril()
        errors = torch.linalg.solve_triangular(
            beta * decay * (k @ k.mT), beta * (v - g.exp() * k @ state), upper=False, unitriangular=True
        )
        outs.append(g.exp() * q @ state + decay * (q @ k.mT) @ errors)
        state = g[:, -1:].exp() * state + ((g[:, -1:] - g).exp() * k).mT @ errors
    return torch.cat(outs, dim=1).transpose(0, 1).contiguous(), state


def _delta_rule(q, k, v, g, beta, state):
    """One sequence, token by token. Inputs are float32 [tokens, heads, ...]; state is [heads, K, V]."""
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
    if len(v) > 128:
        return _delta_rule_in_blocks(q, k, v, g, beta, state)
    out = torch.empty_like(v)
    for t in range(len(v)):
        state = state * g[t].exp()[:, None, None]
        error = v[t] - (state * k[t, :, :, None]).sum(1)
        state = state + k[t, :, :, None] * (error * beta[t, :, None])[:, None]
        out[t] = (state * q[t, :, :, None]).sum(1)
    return out, state


def _spans(cu_seqlens, batch, length):
    starts = range(0, batch * length + 1, length) if cu_seqlens is None else cu_seqlens.tolist()
    return [slice(*span) for span in itertools.pairwise(starts)]


def _gating(grid, *, g, A_log, a, dt_bias, seq_len, NUM_HEADS, beta, threshold, **_):
    shape = (grid[0] * seq_len, NUM_HEADS)
    _at(g, *shape).copy_(_decay(A_log, _at(a, *shape), dt_bias, beta, threshold))


def _split(grid, *, mixed_qkv, z, b, a, mixed_qkvz, mixed_ba, NUM_HEADS_QK, NUM_HEADS_V, HEAD_QK, HEAD_V):
    rows, ratio = grid[0], NUM_HEADS_V // NUM_HEADS_QK
    widths = [HEAD_QK, HEAD_QK, ratio * HEAD_V, ratio * HEAD_V]
    require(all(width & (width - 1) == 0 for width in widths), f"{widths} must be powers of 2")
    *qkv, gate = (x.flatten(1) for x in _at(mixed_qkvz, rows, NUM_HEADS_QK, sum(widths)).split(widths, -1))
    ba = (x.flatten(1) for x in _at(mixed_ba, rows, NUM_HEADS_QK, 2 * ratio).chunk(2, -1))
    for pointer, values in zip((mixed_qkv, z, b, a), (torch.cat(qkv, 1), gate, *ba), strict=True):
        _at(pointer, *values.shape).copy_(values)


def _update(grid, *, q, k, v, a, b, o, h0_source, h0_indices, cu_seqlens, B, T, H, HV, K, V, **rest):
    q, k = (_at(x, B * T, H, K).float() for x in (q, k))
    if rest["USE_QK_L2NORM_IN_KERNEL"]:
        # Unlike prefill's, this epsilon is outside the root.
        q, k = (x / (x.norm(dim=-1, keepdim=True) + 1e-6) for x in (q, k))
    softplus = rest["softplus_beta"], rest["softplus_threshold"]
    g = _decay(rest["A_log"], _at(a, B * T, HV), rest["dt_bias"], *softplus)
    inputs = q * rest["scale"], k, _at(v, B * T, HV, V).float(), g, _at(b, B * T, HV).float().sigmoid()
    states = _at(h0_source, len(h0_source), HV, K, V)
    for span, slot in zip(_spans(cu_seqlens, B, T), h0_indices.tolist(), strict=True):
        state = states[slot].float() if slot >= 0 else torch.zeros(HV, K, V)
        _at(o, B * T, HV, V)[span], state = _delta_rule(*(x[span] for x in inputs), state)
        if slot >= 0:
            states[slot] = state


def _update_from_gates(
    grid, *, q, k, v, g, beta, o, h0_source, h0_indices, cu_seqlens, B, T, H, HV, K, V, **rest
):
    require(
        rest["USE_QK_L2NORM_IN_KERNEL"] and not rest["IS_BETA_HEADWISE"], "the rig has Qwen3.5's form only"
    )
    q, k = (_at(x, B * T, H, K).float() for x in (q, k))
    q, k = (x / (x.norm(dim=-1, keepdim=True) + 1e-6) for x in (q, k))
    gates = (_at(x, B * T, HV).float() for x in (g, beta))
    inputs = q * rest["scale"], k, _at(v, B * T, HV, V).float(), *gates
    states, spans = _at(h0_source, len(h0_source), HV, K, V), _spans(cu_seqlens, B, T)
    for span, slot in zip(spans, _at(h0_indices, len(spans)).tolist(), strict=True):
        state = states[slot].float() if slot >= 0 else torch.zeros(HV, K, V)
        out, state = _delta_rule(*(x[span] for x in inputs), state)
        if not rest["DISABLE_OUTPUT_CALCULATION"]:
            _at(o, B * T, HV, V)[span] = out
        if slot >= 0 and not rest["DISABLE_STATE_UPDATE"]:
            states[slot] = state


def _gated_norm(grid, *, X, Y, W, B, Z, M, N, eps, NORM_BEFORE_GATE, IS_RMS_NORM, **strides):
    shape = (M, grid[1], N)
    x = _at(X, *shape, row_stride=strides["stride_x_row"]).float()
    gate = 1 if Z is None else F.silu(_at(Z, *shape, row_stride=strides["stride_z_row"]).float())
    if not NORM_BEFORE_GATE:
        x = x * gate
    if not IS_RMS_NORM:
        x = x - x.mean(-1, keepdim=True)
    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * _at(W, *shape[1:])
    if B is not None:
        y = y + _at(B, *shape[1:])
    _at(Y, *shape, row_stride=strides["stride_y_row"]).copy_(y * gate if NORM_BEFORE_GATE else y)


class _Kernel:
    """Launched as `kernel[grid](...)`."""

    def __init__(self, name, real, stand_in):
        self.name, self.real, self.stand_in = name, real, stand_in

    def __getitem__(self, grid):
        return functools.partial(launch(self.name)(self._run), grid)

    def _run(self, grid, *args, num_warps=None, num_stages=None, **kwargs):
        kwargs.update(zip(self.real.arg_names, args, strict=False))
        if settings.interpret_triton:
            interpreter.run(self.real, grid, kwargs)
        else:
            self.stand_in(grid, **kwargs)


def _replace(name, stand_in, module):
    setattr(module, name, _Kernel(name, getattr(module, name), stand_in))


def _chunked(q, k, v, g, beta, scale, initial_state, output_final_state, cu_seqlens, normalize):
    (batch, length, heads, width), key_width = v.shape, k.shape[-1]
    require(key_width <= 256, "key heads are at most 256 wide")
    if normalize:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    inputs = [x.flatten(0, 1) for x in (q * scale, k, v, g, beta)]
    spans = _spans(cu_seqlens, batch, length)
    require(spans[-1].stop == batch * length, "cu_seqlens must cover every token")
    shape = (len(spans), heads, key_width, width)
    states = torch.zeros(shape) if initial_state is None else _at(initial_state.contiguous(), *shape)
    results = [_delta_rule(*(x[span] for x in inputs), states[i]) for i, span in enumerate(spans)]
    outs, states = zip(*results, strict=True)
    return torch.cat(outs).view(v.shape), torch.stack(states) if output_final_state else None


def _replace_chunked(module):
    """Prefill is a chain of seven kernels, replaced as one."""
    entry, real = module.chunk_gated_delta_rule, module.ChunkGatedDeltaRuleFunction.apply

    @launch("chunk_gated_delta_rule")
    def apply(q, k, v, g, beta, scale, initial_state, *rest):
        for name, tensor in {"q": q, "k": k, "v": v}.items():
            require_dtype(name, tensor, *{q.dtype}.intersection(FLOATS))
        tensors = [x.float() for x in (q, k, v, g, beta)]
        initial_state = None if initial_state is None else initial_state.float()
        out, state = (real if settings.interpret_triton else _chunked)(*tensors, scale, initial_state, *rest)
        return out.to(q.dtype), state

    @functools.wraps(entry)
    def admit_float32(*args, **kwargs):
        bound = inspect.signature(entry).bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        if given["q"].dtype != torch.float32 or given.pop("head_first"):
            return entry(*args, **kwargs)
        given["scale"] = given["scale"] or given["k"].shape[-1] ** -0.5
        return apply(*given.values())

    module.ChunkGatedDeltaRuleFunction.apply = staticmethod(apply)
    module.chunk_gated_delta_rule = admit_float32


_KERNELS = (
    ("tensorrt_llm._torch.models.modeling_qwen3_next", "fused_gdn_gating_kernel", _gating),
    ("tensorrt_llm._torch.models.modeling_qwen3_next", "fused_qkvzba_split_reshape_cat_kernel", _split),
    (
        f"{_MODULES}.fla.fused_sigmoid_gating_recurrent",
        "fused_sigmoid_gating_delta_rule_update_kernel",
        _update,
    ),
    (
        f"{_MODULES}.fla.fused_recurrent",
        "fused_recurrent_gated_delta_rule_update_fwd_kernel",
        _update_from_gates,
    ),
    (f"{_MODULES}.mamba.layernorm_gated", "_layer_norm_fwd_1pass_kernel", _gated_norm),
)


def install():
    interpreter.install()
    for module, name, stand_in in _KERNELS:
        hooks.after_import(module, functools.partial(_replace, name, stand_in))
    hooks.after_import(f"{_MODULES}.fla.chunk", _replace_chunked)
