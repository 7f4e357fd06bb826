"""The reference as an honest server would round it: a yardstick for this model on these prompts."""

from collections.abc import Iterator
from enum import Flag, auto

import torch

from ...api.generator import Rounding
from ...checkpoint import Checkpoint
from ...formats import NVFP4, Linear, int8, nvfp4
from . import rounding
from .reference import Reference


class Arithmetic(Flag):
    """What a server rounds to fewer than 16 bits, beside the weights."""

    SIXTEEN_BIT = 0
    KV_CACHE = auto()
    ACTIVATIONS = auto()
    """The activations that the checkpoint asks to quantize."""
    EIGHT_BIT = auto()
    """Only those activations that have 8 bits, as where NVFP4 runs on a weight-only kernel."""
    W4A4 = auto()
    """The activations of weight-only NVFP4."""

    @property
    def rounds_activations(self) -> bool:
        return bool(self & ~Arithmetic.KV_CACHE)

    def __str__(self) -> str:
        if self.rounds_activations:
            return "quantized activations"
        return "a quantized KV cache" if self else "16-bit arithmetic"


def activation_bits(checkpoint: Checkpoint, linear: Linear) -> int:
    """Returns the number of bits that the checkpoint asks for at this linear's input."""
    if linear.format is NVFP4:
        return 16 if nvfp4.is_weight_only(linear, checkpoint.metadata.declared(linear.name)) else 4
    if checkpoint.label_of(linear) == int8.WEIGHT_ONLY_LABEL:
        return 16
    return 8 if linear.format.bits == 8 or linear.input_scale else 16


def _bits_under(arithmetic: Arithmetic, checkpoint: Checkpoint, linear: Linear) -> int:
    if Arithmetic.W4A4 in arithmetic and linear.format is NVFP4 and linear.columns % nvfp4.GROUP == 0:
        return 4
    bits = activation_bits(checkpoint, linear)
    is_rounded = Arithmetic.ACTIVATIONS in arithmetic or (Arithmetic.EIGHT_BIT in arithmetic and bits == 8)
    return bits if is_rounded else 16


def fewest_bits(arithmetic: Arithmetic, checkpoint: Checkpoint) -> int:
    cache = (4 if checkpoint.metadata.kv_cache == "NVFP4" else 8) if Arithmetic.KV_CACHE in arithmetic else 16
    return min(cache, *(_bits_under(arithmetic, checkpoint, linear) for linear in checkpoint.all_linears()))


def declared_arithmetic(checkpoint: Checkpoint, w4a4: bool) -> Arithmetic:
    """Returns what the checkpoint asks to round. With activations, a KV cache adds little and is allowed."""
    declared = Arithmetic.KV_CACHE if checkpoint.metadata.kv_cache else Arithmetic.SIXTEEN_BIT
    for more in (Arithmetic.ACTIVATIONS, *[Arithmetic.W4A4] * w4a4):
        if fewest_bits(more, checkpoint) < 16:
            declared |= more | Arithmetic.KV_CACHE
    return declared


def stated_arithmetic(stated: Rounding) -> Arithmetic:
    by_bits = {8: Arithmetic.EIGHT_BIT, 4: Arithmetic.ACTIVATIONS}
    activations = by_bits.get(stated.activation_bits, Arithmetic.SIXTEEN_BIT)
    if stated.w4a4 and stated.activation_bits == 4:
        activations |= Arithmetic.W4A4
    return activations | Arithmetic.KV_CACHE if stated.kv_cache_bits < 16 else activations


def undeclared_arithmetics(checkpoint: Checkpoint, declared: Arithmetic) -> Iterator[Arithmetic]:
    """Yields the further rounding that a server's own options may add."""
    if Arithmetic.KV_CACHE not in declared:
        yield Arithmetic.KV_CACHE
    linears = checkpoint.all_linears()
    if any(
        _bits_under(Arithmetic.W4A4, checkpoint, one) < _bits_under(declared, checkpoint, one)
        for one in linears
    ):
        yield declared | Arithmetic.KV_CACHE | Arithmetic.W4A4


def round_activations(x: torch.Tensor, bits: int, largest: float | None = None) -> torch.Tensor:
    if bits == 16:
        return x
    return rounding.nvfp4(x, largest) if bits == 4 else rounding.fp8(x, largest)


def round_kv_cache(x: torch.Tensor, declared: str) -> torch.Tensor:
    """Rounds to NVFP4, or to FP8 with a scale of 1, which servers use if they read no calibrated scale."""
    return rounding.nvfp4(x) if declared == "NVFP4" else rounding.fp8(x, rounding.FP8_MAX)


class RoundedReference(Reference):
    """A reference that scales by the activations. The checkpoint's scales would excuse a bad calibration."""

    def __init__(self, checkpoint: Checkpoint, arithmetic: Arithmetic) -> None:
        super().__init__(checkpoint)
        self._checkpoint, self._arithmetic = checkpoint, arithmetic

    def _as_residual(self, hidden: torch.Tensor) -> torch.Tensor:
        return rounding.bf16(hidden)

    def _as_cached(self, keys_or_values: torch.Tensor) -> torch.Tensor:
        x, declared = rounding.bf16(keys_or_values), self._checkpoint.metadata.kv_cache
        return round_kv_cache(x, declared) if Arithmetic.KV_CACHE in self._arithmetic else x

    def _apply(self, linear: Linear, x: torch.Tensor) -> torch.Tensor:
        x = round_activations(rounding.bf16(x), _bits_under(self._arithmetic, self._checkpoint, linear))
        return rounding.bf16(super()._apply(linear, x))
