"""Float32 values as the quantized formats would hold them. Each rounds along the last axis."""

import torch

from ...formats.nvfp4 import GROUP

FP8_MAX, FP4_MAX = 448, 6
_TINY = 1e-20


def _round(x: torch.Tensor, mantissa_bits: int, lowest_exponent: int, largest: float) -> torch.Tensor:
    step = torch.exp2(x.abs().log2_().floor_().clamp_(min=lowest_exponent).sub_(mantissa_bits))
    return (x / step).round_().mul_(step).clamp_(-largest, largest)


def bf16(x: torch.Tensor) -> torch.Tensor:
    return x.bfloat16().float()


def fp8(x: torch.Tensor, largest: float | None = None) -> torch.Tensor:
    """Rounds to FP8 with a scale that fits `largest`, which by default is each row's own maximum."""
    scale = (x.abs().amax(-1, keepdim=True).clamp(min=_TINY) if largest is None else largest) / FP8_MAX
    return _round(x / scale, 3, -6, FP8_MAX).mul_(scale)


def nvfp4(x: torch.Tensor, largest: float | None = None, group: int = GROUP) -> torch.Tensor:
    groups = x.unflatten(-1, (-1, group))
    scale = (fp8(groups.abs().amax(-1), largest) / FP4_MAX).clamp(min=_TINY)[..., None]
    return _round(groups / scale, 1, 0, FP4_MAX).mul_(scale).flatten(-2)


def integers(x: torch.Tensor, bits: int, group: int) -> torch.Tensor:
    """Rounds to the nearest symmetric integer, with a scale for each group."""
    groups = x.unflatten(-1, (-1, group))
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=_TINY) / (2 ** (bits - 1) - 1)
    return (groups / scale).round_().mul_(scale).flatten(-2)
