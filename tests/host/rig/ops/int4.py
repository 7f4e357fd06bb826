"""The product of 16-bit activations and group-scaled INT4 weights."""

import functools

import torch

from ..config import settings
from ..kernel import FLOATS, require, require_input, require_multiple, require_sm
from .registry import override


def _nibbles(packed):
    pairs = packed.view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten().long()


@functools.cache
def _origins(k, n, sm):
    """Where each of the kernel's nibbles was in `[K, N]`: the host's own packer is shown their numbers."""
    from tensorrt_llm.quantization.functional import preprocess_weights_for_mixed_gemm

    numbers, origins = torch.arange(k * n).view(k, n), 0
    for shift in range(0, (k * n).bit_length(), 4):
        digits = (numbers >> shift & 15).to(torch.uint8)
        packed = (digits[:, 0::2] | digits[:, 1::2] << 4).view(torch.int8)
        moved = preprocess_weights_for_mixed_gemm(packed, torch.quint4x2, torch.float16, sm_=sm)
        origins = origins | (_nibbles(moved) ^ 8) << shift  # it also adds 8 to each value
    return origins


@override
def finegrained_mixed_dtype_gemm(
    input, weight, scales, group_size, has_zero_point, output_dtype, alpha=None, bias=None, zeros=None
):
    from tensorrt_llm._torch.custom_ops.torch_custom_ops import FinegrainedMixedDtypeGemm

    require_sm(settings.sm <= FinegrainedMixedDtypeGemm.MAX_SUPPORTED_SM_VERSION)
    if settings.sm > 90:
        raise NotImplementedError("the rig lacks the INT4 layout of SM100 and SM103")
    require_input("activation", input, *FLOATS)
    require_input("weight", weight, torch.int8, torch.uint8)
    require(output_dtype == input.dtype, "the output has the activation's type")
    require(group_size in (64, 128), f"groups are of 64 or 128, not {group_size}")
    require(has_zero_point == (zeros is not None), "zeros go with has_zero_point")
    k, n = weight.shape[0], 2 * weight.shape[1]
    require(input.shape[-1] == k, f"can't multiply {tuple(input.shape)} by {(k, n)}")
    require_multiple(64, K=k, N=n)
    for tensor in (scales, zeros) if has_zero_point else (scales,):
        require_input("scales and zeros", tensor, input.dtype)
        require(tensor.shape == (k / group_size, n), "each group of each output needs one scale")
    if alpha is not None or bias is not None:
        raise NotImplementedError("the rig's INT4 product has no alpha or bias")
    values = torch.empty(k * n).index_put_((_origins(k, n, settings.sm),), _nibbles(weight) - 8.0)
    decoded = values.view(-1, group_size, n) * scales.float()[:, None]
    if has_zero_point:
        decoded += zeros.float()[:, None]
    return (input.float() @ decoded.view(k, n)).to(output_dtype)
