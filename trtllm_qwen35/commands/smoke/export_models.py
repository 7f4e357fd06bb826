"""An export as a server computes it, and its base as plain rounding to the same formats would leave it."""

import math
from typing import NamedTuple

import torch

from ...checkpoint import Checkpoint
from ...formats import NVFP4, PLAIN, Linear
from ...weights.codecs import decode, encoded
from ...weights.reader import Reader
from . import rounding
from .arithmetic import activation_bits, round_activations, round_kv_cache
from .reference import Reference

_SAMPLED_ROWS = 128
# Calibration saw other text, so an honest range may be this far from that of the text at hand.
_NARROWEST_RANGE, _WIDEST_RANGE = 1 / 4, 16
# A 16-bit weight that is this far from the base's was quantized once, and decoded again.
_DECODED_FP8, _DECODED_NVFP4 = 0.01, 0.05


class Likeness(NamedTuple):
    """How closely an export's weight matches the base's, on their first rows."""

    gain: float
    error: float


def compare_weights(export: Checkpoint, base: Checkpoint) -> dict[str, Likeness]:
    reader, originals, found = Reader(), {linear.name: linear for linear in base.all_linears()}, {}
    for linear in export.all_linears():
        original = originals.get(linear.name)
        if original and (original.rows, original.columns) == (linear.rows, linear.columns):
            rows = slice(0, min(linear.rows, _SAMPLED_ROWS))
            ours, theirs = (
                decode(one, encoded(one, reader), torch.float32, rows) for one in (linear, original)
            )
            if size := float(theirs.norm()):
                gain = float((ours * theirs).sum()) / size**2
                found[linear.name] = Likeness(gain, float((ours - theirs).norm()) / size)
    return found


class _Rounding(Reference):
    """Computes with `weights`, and rounds activations and the KV cache where `export` asks for that."""

    def __init__(self, weights: Checkpoint, export: Checkpoint) -> None:
        super().__init__(weights)
        self._export, self._exported = export, {linear.name: linear for linear in export.all_linears()}

    def _input_range(self, calibrated: float, x: torch.Tensor) -> float:
        return calibrated

    def _as_cached(self, keys_or_values: torch.Tensor) -> torch.Tensor:
        declared = self._export.metadata.kv_cache
        return round_kv_cache(keys_or_values, declared) if declared else keys_or_values

    def _round_input(self, exported: Linear, x: torch.Tensor) -> torch.Tensor:
        bits, largest = activation_bits(self._export, exported), None
        if exported.input_scale and bits < 16:
            largest_code = rounding.FP8_MAX * (rounding.FP4_MAX if bits == 4 else 1)
            scale = exported.factor(self._reader.scalar(exported.input_scale))
            largest = self._input_range(largest_code * scale, x)
        return round_activations(x, bits, largest)

    def _apply(self, linear: Linear, x: torch.Tensor) -> torch.Tensor:
        exported = self._exported.get(linear.name)
        if exported and linear.pre_quant_scale:  # it is the smoothed input that is rounded
            smoothing = self._reader.read(linear.pre_quant_scale).float()
            x = self._round_input(exported, x * smoothing) / smoothing
        elif exported:
            x = self._round_input(exported, x)
        return super()._apply(linear, x)


class Exported(_Rounding):
    def __init__(self, export: Checkpoint) -> None:
        super().__init__(export, export)


class PlainlyRounded(_Rounding):
    def __init__(self, base: Checkpoint, export: Checkpoint, likeness: dict[str, Likeness]) -> None:
        super().__init__(base, export)
        self._likeness = likeness

    def _input_range(self, calibrated: float, x: torch.Tensor) -> float:
        seen = float(x.abs().max()) or 1.0
        return min(max(calibrated, _NARROWEST_RANGE * seen), _WIDEST_RANGE * seen)

    def _as_stored(self, linear: Linear, weight_rows: torch.Tensor) -> torch.Tensor:
        if linear.name not in self._likeness:
            return weight_rows
        exported, error = self._exported[linear.name], self._likeness[linear.name].error
        if exported.format is PLAIN:
            if error > _DECODED_NVFP4:
                return rounding.nvfp4(weight_rows, group=math.gcd(rounding.GROUP, linear.columns))
            return rounding.fp8(weight_rows) if error > _DECODED_FP8 else weight_rows
        if exported.format is NVFP4:
            return rounding.nvfp4(weight_rows, group=exported.group_size)
        if exported.format.number_type == "int":
            return rounding.integers(weight_rows, exported.format.bits, exported.group_size)
        return rounding.fp8(weight_rows)
