"""Matrix products."""

import functools

import torch

from .. import formats, hooks
from ..config import settings
from ..kernel import FLOATS, FP8, require, require_dtype, require_input, require_multiple, require_sm
from .registry import native, native_or_override, override

NVFP4_SMS = (100, 103, 120, 121)
_SCALED_MM = (
    "(Tensor mat_a, Tensor mat_b, Tensor scale_a, Tensor scale_b, Tensor? bias, ScalarType? out_dtype,"
    " bool to_userbuffers=False) -> Tensor"
)


def _check_shapes(a, weight):
    require(a.dim() == weight.dim() == 2, "operands must be matrices")
    require(a.shape[1] == weight.shape[1], f"can't multiply {tuple(a.shape)} by {tuple(weight.t().shape)}")
    require(a.stride(1) == weight.stride(1) == 1, "K must be the fastest dimension of both operands")


def _check_fp8(a, weight, *scales):
    _check_shapes(a, weight)
    require_dtype("activation", a, FP8)
    require_dtype("weight", weight, FP8)
    for scale in scales:
        require_input("scale", scale, torch.float32)


@native("(Tensor mat_a, Tensor mat_b, Tensor? bias, ScalarType? out_dtype) -> Tensor")
def cublas_mm(a, b, bias, out_dtype):
    _check_shapes(a, b.t())
    require_dtype("activation", a, *FLOATS)
    require_dtype("weight", b, a.dtype)
    y = a.float() @ b.float()
    return (y if bias is None else y + bias).to(out_dtype or a.dtype)


def _scaled_mm(a, b, scale_a, scale_b, bias, out_dtype):
    _check_fp8(a, b.t(), scale_a, scale_b)
    require(bias is None, "a bias is not supported")
    require(scale_a.numel() == scale_b.numel() == 1, "scales are read as scalars")
    require(out_dtype in FLOATS, f"can't write {out_dtype}")
    if settings.on_gpu and settings.round_activations:  # cuBLASLt, as in the host
        return torch._scaled_mm(a, b, scale_a.reshape(()), scale_b.reshape(()), out_dtype=out_dtype)
    return (formats.from_fp8(a) @ b.float() * scale_a.reshape(()) * scale_b.reshape(())).to(out_dtype)


@native(_SCALED_MM)
def cublas_scaled_mm(a, b, scale_a, scale_b, bias, out_dtype, to_userbuffers=False):
    require_sm(settings.sm >= 89)
    require_multiple(16, K=b.shape[0], N=b.shape[1])
    return _scaled_mm(a, b, scale_a, scale_b, bias, out_dtype)


@native(_SCALED_MM)
def cuda_scaled_mm(a, b, scale_a, scale_b, bias, out_dtype, to_userbuffers=False):
    # The real op doesn't check these: it returns without writing its output.
    require(len(a) <= 16, "at most 16 rows")
    require_multiple(16, K=b.shape[0])
    require_multiple(2, N=b.shape[1])
    return _scaled_mm(a, b, scale_a, scale_b, bias, out_dtype)


@override
def fp8_rowwise_gemm(a, weight, a_scale, weight_scale, out_dtype, to_userbuffers=False):
    require_sm(settings.sm in (89, 90) or settings.sm >= 120)
    _check_fp8(a, weight, a_scale, weight_scale)
    require(len(a_scale) == len(a) and len(weight_scale) == len(weight), "each row needs one scale")
    require(out_dtype in FLOATS, f"can't write {out_dtype}")
    # CUTLASS moves 128 bits at a time: 16 FP8 inputs, 8 outputs.
    require_multiple(16, K=weight.shape[1])
    require_multiple(8, N=weight.shape[0])
    y = formats.from_fp8(a) @ weight.float().t()
    return (y * a_scale.view(-1, 1) * weight_scale.view(1, -1)).to(out_dtype)


@native_or_override("(Tensor mat1, Tensor mat2, Tensor mat1Scale, Tensor mat2Scale) -> Tensor")
def fp8_block_scaling_gemm(a, weight, a_scale, weight_scale, tune_max_num_tokens=None):
    # A host that has a kernel for SM120 gives it scales of another kind: powers of two, packed in int32.
    if settings.sm == 120 and weight_scale.dtype == torch.int32:
        raise NotImplementedError("the rig lacks the block-scaled FP8 kernel of SM120")
    require_sm(settings.sm in (89, 90, 100, 103))
    _check_fp8(a, weight, a_scale, weight_scale)
    require_multiple(128 if settings.sm == 89 else 16, K=weight.shape[1])
    require_multiple(16, N=weight.shape[0])
    x = formats.from_fp8(a) * formats.spread(a_scale.t(), a.shape, rows=1)
    y = x @ (weight.float() * formats.spread(weight_scale, weight.shape)).t()
    return y.to(getattr(a.untyped_storage(), "source_dtype", torch.bfloat16))


@override
def fp8_swap_ab_gemm(*args, **kwargs):
    raise NotImplementedError("the rig has no DeepGEMM, which block-scaled FP8 uses on SM100 and SM103")


@override
def nvfp4_gemm(a, weight, a_scales, weight_scales, alpha, out_dtype, to_userbuffers=False, backends=None):
    """With CUTLASS's limits: a host that has other backends falls back on that one."""
    require_sm(settings.sm in NVFP4_SMS)
    _check_shapes(a, weight)
    for tensor in (a, weight, a_scales, weight_scales):
        require_input("packed data and block scales", tensor, torch.uint8)
    require_input("alpha", alpha, torch.float32)
    require(out_dtype in FLOATS, f"can't write {out_dtype}")
    require_multiple(32, K=weight.shape[1] * 2, N=weight.shape[0])
    y = formats.from_nvfp4(a, a_scales) @ formats.from_nvfp4(weight, weight_scales).t()
    return (y * alpha.reshape(())).to(out_dtype)


class _PosingAsBf16(torch.Tensor):
    """Float32 data that passes a dtype check made in Python."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    dtype = torch.bfloat16


def _admit_float32_blocks(linear):
    """The host asserts the block-scaled kernel's dtype limit itself, so the waiver has to reach there."""
    apply = linear.FP8BlockScalesLinearMethod.apply

    @functools.wraps(apply)
    def waived(self, module, input, *args, **kwargs):
        if input.dtype == torch.float32:
            input = input.as_subclass(_PosingAsBf16)
        return apply(self, module, input, *args, **kwargs)

    linear.FP8BlockScalesLinearMethod.apply = waived


def _route_autodeploy_fp8(quant):
    """AutoDeploy rounds activations in Python, and multiplies with torch's wrapper of cuBLAS."""

    def addmm(a, scale_a, b, scale_b, out_dtype, bias, use_fast_accum):
        return torch.ops.trtllm.cublas_scaled_mm(a, b, scale_a, scale_b, bias, out_dtype)

    quant._to_fp8 = lambda x, scale: formats.to_fp8((x.float() / scale).contiguous())
    quant.addmm_float8_unwrapped = addmm


def install():
    torch.classes.trtllm.CublasLtFP4GemmRunner = None  # the host only asks whether it is there
    hooks.after_import("tensorrt_llm._torch.auto_deploy.custom_ops.quant", _route_autodeploy_fp8)
    hooks.after_import("tensorrt_llm._torch.modules.linear", _admit_float32_blocks)
