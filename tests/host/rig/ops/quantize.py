"""Ops that quantize activations or lay out scales."""

import torch
import torch.nn.functional as F

from .. import formats
from ..config import settings
from ..kernel import FLOATS, FP8, fused, require, require_dtype, require_input, require_multiple
from .registry import native, override


def _check_fp8_source(x):
    require_input("input", x, *FLOATS)
    require(x.dim() >= 2 and x.numel() > 0, "input must be a non-empty matrix")


def _dynamic_fp8(x, dims):
    _check_fp8_source(x)
    # The real ops return the scale in the input's dtype.
    scale = (x.float().abs().amax(dims, keepdim=True) / formats.FP8_MAX).clamp_min(1 / (448 * 512))
    scale = scale.to(x.dtype)
    return formats.to_fp8(x.float() / scale.float()), scale


@fused
def _scaled_to_fp8(x, scale):
    return formats.round_fp8(x.float() / scale)


@native("(Tensor input, Tensor scales) -> (Tensor, Tensor)", "tensorrt_llm")
def static_quantize_e4m3_per_tensor(x, scale):
    _check_fp8_source(x)
    require_dtype("scale", scale, torch.float32)
    if settings.round_activations:
        return _scaled_to_fp8(x, scale.reshape(())), scale.clone()
    return formats.to_fp8(x.float() / scale.reshape(())), scale.clone()


@native("(Tensor input) -> (Tensor, Tensor)", "tensorrt_llm")
def quantize_e4m3_per_tensor(x):
    return _dynamic_fp8(x, tuple(range(x.dim())))


@native("(Tensor activation) -> (Tensor, Tensor)", "tensorrt_llm")
def quantize_e4m3_activation(x):
    return _dynamic_fp8(x, -1)


@native("(Tensor input) -> (Tensor, Tensor)")
def fp8_quantize_1x128(x):
    x = x.as_subclass(torch.Tensor)  # see gemm._PosingAsBf16
    require_input("input", x, torch.bfloat16, torch.float32)
    require(x.dim() == 2, "input must be a matrix")
    require_multiple(16, K=x.shape[1])
    data, scales = formats.to_fp8_blocks(x.float())
    data.untyped_storage().source_dtype = x.dtype
    return data, scales.t().contiguous()


@native(
    "(Tensor input, Tensor? globalScale, int sfVecSize, bool sfUseUE8M0=False,"
    " bool isSfSwizzledLayout=True) -> (Tensor, Tensor)"
)
def fp4_quantize(x, scale, block, ue8m0=False, swizzled=True):
    if ue8m0:
        raise NotImplementedError("the rig has no MXFP4")
    require_input("input", x, *FLOATS, FP8)
    require(x.dim() >= 2, "input must be a matrix")
    require(scale is not None and block == 16, "NVFP4 needs a global scale and blocks of 16")
    require_input("global scale", scale, torch.float32)
    require_multiple(16, K=x.shape[-1])
    values = formats.from_fp8(x) if x.dtype == FP8 else x.float()
    packed, scales = formats.to_nvfp4(values.flatten(0, -2) * scale.reshape(()), swizzled)
    return packed.view(*x.shape[:-1], -1), scales


@native("(Tensor scales) -> Tensor")
def block_scale_interleave(scales):
    require_input("scales", scales, torch.uint8)
    require(scales.dim() in (2, 3), "scales must have 2 or 3 dimensions")
    return torch.cat([formats.swizzle(matrix) for matrix in scales.view(-1, *scales.shape[-2:])])


@fused
def _swiglu(x):
    gate, up = x.float().chunk(2, dim=1)
    return F.silu(gate) * up


@override
def silu_and_mul(x, scale=None, dtype=None):
    require_dtype("x", x, *FLOATS)
    require(x.dim() == 2 and x.stride(1) == 1, "x must be a row-major matrix")
    require_multiple(2, width=x.shape[1])
    y = _swiglu(x)
    if scale is not None:
        y = y / scale.reshape(())
    return formats.to_fp8(y) if dtype == FP8 else y.to(dtype or x.dtype)
