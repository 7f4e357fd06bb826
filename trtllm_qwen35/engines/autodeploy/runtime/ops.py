"""Ops that the host may lack, in the stateless form that is exported.

`state.py` replaces the first two with ones that keep state, before the graph is run.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ....formats import nvfp4


def uses_hosts_ops() -> bool:
    """Whether the host's gated-delta op keeps a float32 state. It does in releases where it takes `A_log`."""
    op = getattr(torch.ops.auto_deploy, "torch_gated_delta_rule", None)
    return op is not None and any(argument.name == "A_log" for argument in op.default._schema.arguments)


def log_decay(a: Tensor, A_log: Tensor, dt_bias: Tensor) -> Tensor:
    return -A_log.exp() * F.softplus(a.float() + dt_bias)


def unit_heads(x: Tensor, heads: int) -> Tensor:
    """Returns L2-normalized queries or keys, repeated so that each of `heads` value heads has one."""
    wide = x.float()
    unit = (wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) + 1e-6)).to(x.dtype)
    return unit.repeat_interleave(heads // x.shape[2], dim=2)


@torch.library.custom_op("trtllm_qwen35::convolution", mutates_args=())
def convolution(x: Tensor, weight: Tensor) -> Tensor:
    """A causal convolution of each channel of `[batch, tokens, channels]`, then SiLU."""
    padded = F.pad(x.transpose(1, 2), (weight.shape[-1] - 1, 0))
    return F.silu(F.conv1d(padded, weight, groups=len(weight))).transpose(1, 2).contiguous()


@torch.library.custom_op("trtllm_qwen35::delta_rule", mutates_args=())
def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor, state_dtype: str
) -> Tensor:
    """The gated delta rule on `[batch, tokens, heads, width]`. `state_dtype` is for the cache."""
    q, k = (unit_heads(x.float(), v.shape[2]) for x in (q, k))
    decay, beta = log_decay(a, A_log, dt_bias).exp(), b.float().sigmoid()
    state, out = q.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]), v.new_empty(v.shape)
    for t in range(v.shape[1]):
        state *= decay[:, t, :, None, None]
        error = v[:, t] - (state * k[:, t, :, :, None]).sum(2)
        state += k[:, t, :, :, None] * (error * beta[:, t, :, None])[:, :, None]
        out[:, t] = (state * q[:, t, :, :, None]).sum(2) * k.shape[3] ** -0.5
    return out


@torch.library.custom_op("trtllm_qwen35::experts", mutates_args=())
def experts(
    x: Tensor, top_k_index: Tensor, top_k_weights: Tensor, up_gate: Tensor, down: Tensor, scales: list[Tensor]
) -> Tensor:
    """Runs the host's fused MoE kernel, called as its PyTorch backend calls it.

    AutoDeploy's own ops take each expert's tensors separately, which makes 100,000 graph inputs for a large
    model, and on 1.2.0rc1 they run quantized experts one by one.
    """
    rows, more = x.reshape(-1, x.shape[-1]).contiguous(), {}
    if up_gate.dtype == torch.float8_e4m3fn:
        rows, _ = torch.ops.tensorrt_llm.static_quantize_e4m3_per_tensor(rows, scales[3])
    elif up_gate.dtype == torch.uint8:
        rows, more["input_sf"] = torch.ops.trtllm.fp4_quantize(rows, scales[0], nvfp4.GROUP, False)
        up_gate, down = up_gate.view(torch.int64), down.view(torch.int64)
    top_k_index, top_k_weights = (
        t.reshape(len(rows), -1).contiguous() for t in (top_k_index.int(), top_k_weights)
    )
    out = torch.ops.trtllm.fused_moe(
        rows, top_k_index, top_k_weights, up_gate, None, down, None, x.dtype, scales, **more
    )
    return out[0].view(x.shape)


def like_first(x: Tensor, *rest: object) -> Tensor:
    return x.new_empty(x.shape)


def like_values(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> Tensor:
    return v.new_empty(v.shape)


convolution.register_fake(like_first)
delta_rule.register_fake(like_values)
experts.register_fake(like_first)
