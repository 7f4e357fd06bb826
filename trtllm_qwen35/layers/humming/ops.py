"""Humming's GEMMs as torch ops, which AutoDeploy can export before the weights exist.

They are safe in a CUDA graph: they never wait for the device, and no shape depends on data.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...planning.humming import GemmSpec
from .gemm import gemm_for, tensor_names

_GEMM_SPECS: dict[str, GemmSpec] = {}


def key_of(gemm_spec: GemmSpec) -> str:
    """An op's arguments can't be objects, so a GEMM is passed by this key."""
    _GEMM_SPECS[repr(gemm_spec)] = gemm_spec
    return repr(gemm_spec)


def _bound(key: str, tensors: list[Tensor], inputs: Tensor) -> Callable[..., Tensor]:
    gemm_spec = _GEMM_SPECS[key]
    gemm = gemm_for(gemm_spec, inputs.dtype, inputs.device)
    named = dict(zip(tensor_names(gemm_spec), tensors, strict=True))
    return lambda rows, **options: gemm(rows, named, **options)


@torch.library.custom_op("trtllm_qwen35::humming_linear", mutates_args=())
def linear(x: Tensor, key: str, tensors: list[Tensor], tuning_m: int = 0) -> Tensor:
    outputs = _bound(key, tensors, x)(x.reshape(-1, x.shape[-1]), tuning_m=tuning_m)
    return outputs.view(*x.shape[:-1], -1)


@linear.register_fake
def _linear_shape(x: Tensor, key: str, *_: Any, **__: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], _GEMM_SPECS[key].rows)


@torch.library.custom_op("trtllm_qwen35::humming_grouped", mutates_args=())
def grouped(x: Tensor, offsets: Tensor, key: str, tensors: list[Tensor]) -> Tensor:
    """Multiplies each expert's rows, which `offsets` marks, by its matrix."""
    return _bound(key, tensors, x)(x, offsets=offsets)


@torch.library.custom_op("trtllm_qwen35::humming_experts", mutates_args=())
def experts(
    x: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up: str,
    gate_up_tensors: list[Tensor],
    down: str,
    down_tensors: list[Tensor],
    first: int | None,
    tuning_m: int = 0,
) -> Tensor:
    """`first` is the rank's first expert, or None if it has them all. Other ranks' experts add nothing."""
    count, top_k, hidden = _GEMM_SPECS[gate_up].experts, top_k_index.shape[-1], x.shape[-1]
    chosen = top_k_index.flatten()
    if first is not None:  # other ranks' rows are sorted to the end, where no kernel writes
        elsewhere = (chosen < first) | (chosen >= first + count)
        chosen = (chosen - first).masked_fill(elsewhere, count)
    in_order, order = chosen.sort()
    offsets = torch.searchsorted(in_order, torch.arange(count + 1, dtype=chosen.dtype, device=x.device))
    options = {"offsets": offsets, "tuning_m": tuning_m}

    inputs = x.reshape(-1, hidden).index_select(0, order // top_k)
    gate, up = _bound(gate_up, gate_up_tensors, x)(inputs, **options).chunk(2, dim=1)
    outputs = _bound(down, down_tensors, x)(functional.silu(gate).mul_(up), **options)
    by_token = inputs.index_copy_(0, order, outputs)  # the inputs' memory is free by now
    if first is not None:
        by_token.masked_fill_(elsewhere[:, None], 0)
    weights = top_k_weights.reshape(-1, 1, top_k).to(x.dtype)
    return torch.bmm(weights, by_token.view(-1, top_k, hidden)).view(x.shape)


@experts.register_fake
def _experts_shape(x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.new_empty(x.shape)
