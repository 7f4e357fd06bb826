"""FlashInfer's norms and rotation. The host's torch fallbacks would hide that these work in place."""

import torch

from . import rope, stubs
from .kernel import FLOATS, fused, launch, require, require_dtype


def _check(x, weight):
    require_dtype("input", x, *FLOATS)
    require_dtype("weight", weight, x.dtype)
    require(
        x.stride(-1) == 1 and weight.shape == x.shape[-1:], "weight must match input's adjacent last axis"
    )


def _normalize(values, weight, eps, offset):
    scaled = values.float() * torch.rsqrt(values.float().square().mean(-1, keepdim=True) + eps)
    return (scaled * (weight.float() + offset)).to(weight.dtype)


@fused
def _add_and_normalize(x, residual, weight, eps, offset):
    total = x.float() + residual.float()
    residual.copy_(total)
    x.copy_(_normalize(total, weight, eps, offset))


def _norm(offset):
    normalize = fused(_normalize)

    @launch("flashinfer rmsnorm")
    def norm(x, weight, eps, enable_pdl=False):
        _check(x, weight)
        return normalize(x, weight, eps, offset)

    return norm


def _add_norm(offset):
    @launch("flashinfer fused_add_rmsnorm")
    def add_norm(x, residual, weight, eps, enable_pdl=False):
        _check(x, weight)
        require(
            x.dim() == 2 and x.shape == residual.shape, "input and residual must be matrices of one shape"
        )
        require_dtype("residual", residual, x.dtype)
        _add_and_normalize(x, residual, weight, eps, offset)

    return add_norm


@launch("flashinfer rope")
def _apply_rope(positions, query, key, head_size, cos_sin, is_neox=True):
    require_dtype("cos_sin_cache", cos_sin, torch.float32)
    require(positions.numel() == len(query), "each token needs one position")
    require(head_size in (64, 128, 256, 512), f"head size must be 64, 128, 256 or 512, not {head_size}")
    cos, sin = cos_sin[positions.flatten().long()].chunk(2, dim=-1)
    for x in (query, key):
        require_dtype("query and key", x, *FLOATS)
        heads = x.view(len(x), -1, head_size)
        heads.copy_(rope.rotate(heads, cos, sin, is_neox))


def install():
    stand_ins = {
        "__version__": "0.3.1",
        "norm.rmsnorm": _norm(0),
        "norm.gemma_rmsnorm": _norm(1),
        "norm.fused_add_rmsnorm": _add_norm(0),
        "norm.gemma_fused_add_rmsnorm": _add_norm(1),
        "rope.apply_rope_with_cos_sin_cache_inplace": _apply_rope,
    }
    for name, stand_in in stand_ins.items():
        stubs.provide(f"flashinfer.{name}", stand_in)
