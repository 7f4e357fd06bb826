"""Routing, and the CUTLASS backend's experts.

Each format checks its arguments and returns two functions of (expert, rows): the first and second product.
"""

import torch
import torch.nn.functional as F

from .. import capturable, formats
from ..config import settings
from ..kernel import FLOATS, FP8, require, require_dtype, require_input, require_multiple, require_sm
from .gemm import NVFP4_SMS
from .registry import native, override

_UNSUPPORTED = (
    "fc1_expert_biases",
    "fc2_expert_biases",
    "swiglu_alpha",
    "swiglu_beta",
    "swiglu_limit",
    "enable_alltoall",
    "use_w4_group_scaling",
    "use_int8_woq_per_channel",
    "use_mxfp8_act_scaling",
    "min_latency_mode",
    "out_tensor",
)
_SWIGLU = 5


@native("(Tensor router_logits, SymInt topk, ScalarType? output_dtype=None) -> (Tensor, Tensor)")
def renorm_moe_routing_op(logits, top_k, dtype=None):
    require_input("router_logits", logits, *FLOATS)
    require(logits.dim() == 2, "router_logits must be a matrix")
    require(top_k <= 8 and logits.shape[1] <= 128, "at most 8 of at most 128 experts")
    require(dtype in (None, torch.float32, torch.bfloat16), f"can't write {dtype}")
    values, experts = logits.float().topk(top_k)
    return experts.int(), values.softmax(-1).to(dtype or torch.float32)


def _unquantized(x, w1, w2):
    require_dtype("input", x, *FLOATS)
    require_dtype("weights", w1, x.dtype)
    require_multiple(8, hidden_size=w2.shape[1], expert_width=w2.shape[2])
    return lambda e, rows: x[rows].float() @ w1[e].float().t(), lambda e, h: h @ w2[e].float().t()


def _fp8(x, w1, w2, scales):
    require_sm(settings.sm >= 89)
    require_dtype("input", x, FP8)
    require_multiple(16, hidden_size=w2.shape[1], expert_width=w2.shape[2])
    require(len(scales) == 4, "FP8 needs 4 scales")
    for scale in scales:
        require_input("scale", scale, torch.float32)
    dequant1, quant2, dequant2, _ = scales
    require(dequant1.shape == dequant2.shape == (len(w1),), "each expert needs one scale")
    values, quant2 = formats.from_fp8(x), quant2.expand(len(w1))
    return (
        lambda e, rows: values[rows] @ w1[e].float().t() * dequant1[e],
        lambda e, h: formats.from_fp8(formats.to_fp8(h * quant2[e])) @ w2[e].float().t() * dequant2[e],
    )


def _fp8_blocks(x, w1, w2, scales):
    require_sm(settings.sm == 90)
    require_dtype("input", x, torch.bfloat16, torch.float32)
    require_dtype("weights", w1, FP8)
    # Up and gate share one grid of scales, so the border between them must lie on it.
    require_multiple(128, hidden_size=w2.shape[1], expert_width=w2.shape[2])
    for scale in scales:
        require_input("scale", scale, torch.float32)

    def product(h, weight, scale):
        data, h_scale = formats.to_fp8_blocks(h)
        h = formats.from_fp8(data) * formats.spread(h_scale, h.shape, rows=1)
        return h @ (weight.float() * formats.spread(scale, weight.shape)).t()

    return (
        lambda e, rows: product(x[rows].float(), w1[e], scales[0][e]),
        lambda e, h: product(h, w2[e], scales[1][e]),
    )


def _nvfp4(x, w1, w2, scales, x_scales, swizzled):
    require_sm(settings.sm in NVFP4_SMS)
    require(len(scales) == 6, "NVFP4 needs 6 scales")
    quant1, blocks1, alpha1, quant2, blocks2, alpha2 = scales
    for scale in (quant1, alpha1, quant2, alpha2):
        require_input("scale", scale, torch.float32)
    for blocks in (blocks1, blocks2):
        require_input("block scales", blocks, torch.int32)
    require(alpha1.shape == alpha2.shape == (len(w1),), "each expert needs one alpha")
    require_multiple(128, hidden_size=w2.shape[1])
    require_multiple(64, expert_width=w1.shape[1] // 2)
    if x_scales is None:
        require_dtype("input", x, *FLOATS)
        (x, x_scales), swizzled = formats.to_nvfp4(x.float() * quant1), True
    values, quant2 = formats.from_nvfp4(x.view(torch.uint8), x_scales, swizzled), quant2.expand(len(w1))

    def weight(packed, blocks):
        return formats.from_nvfp4(packed.view(torch.uint8), blocks.view(torch.uint8)).t()

    return (
        lambda e, rows: values[rows] @ weight(w1[e], blocks1[e]) * alpha1[e],
        lambda e, h: (
            formats.from_nvfp4(*formats.to_nvfp4(h * quant2[e])) @ weight(w2[e], blocks2[e]) * alpha2[e]
        ),
    )


@override
def fused_moe(*args):
    schema = torch.ops.trtllm.fused_moe.default._schema.arguments
    # The dispatcher leaves out trailing arguments that are at their defaults.
    given = {a.name: args[i] if i < len(args) else a.default_value for i, a in enumerate(schema)}
    for name in _UNSUPPORTED:
        if given.get(name) is not None and given[name] is not False:
            raise NotImplementedError(f"the rig's fused_moe has no {name}")
    if given.get("activation_type", _SWIGLU) != _SWIGLU:
        raise NotImplementedError("the rig's fused_moe has only SwiGLU")
    x, chosen, shares, w1, _, w2, _, out_dtype, scales = args[:9]
    require(x.dim() == 2 and x.is_contiguous(), "input must be a contiguous matrix")
    require_input("token_selected_experts", chosen, torch.int32)
    require_input("token_final_scales", shares, torch.float32)
    require(w1.dim() == w2.dim() == 3 and len(w1) == len(w2), "weights must be [experts, N, K]")
    require_input("fc2 weights", w2, w1.dtype)
    require(out_dtype in FLOATS, f"can't write {out_dtype}")

    if given["use_deepseek_fp8_block_scale"]:
        first, second = _fp8_blocks(x, w1, w2, scales)
    elif w1.dtype == FP8:
        first, second = _fp8(x, w1, w2, scales)
    elif w1.dtype == torch.int64:
        first, second = _nvfp4(x, w1, w2, scales, given["input_sf"], given["swizzled_input_sf"])
    else:
        first, second = _unquantized(x, w1, w2)
        if settings.capturable:
            return [capturable.experts(x, chosen, shares, w1, w2).to(out_dtype)]

    y = torch.zeros(len(x), w2.shape[1])
    for expert in range(len(w1)):
        rows, places = torch.where(chosen == expert + given["ep_rank"] * len(w1))
        if len(rows):
            up, gate = first(expert, rows).chunk(2, dim=1)
            y.index_add_(0, rows, second(expert, F.silu(gate) * up) * shares[rows, places, None])
    return [y.to(out_dtype)]
