"""Humming's weight-only kernels, and how a unit's weights are laid out for them."""

import math
from dataclasses import dataclass

from ...checkpoint import Checkpoint
from ...formats import FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR, INT4, INT8, NVFP4, Format, Linear
from ...formats.fp8 import BLOCK
from ...hosts.options.values import DTYPE_BYTES
from ..kernel import Kernel, Obstacle, Provider, Reason, round_up
from ..target import Target
from ..units import Unit
from .common import common_obstacle

TURING_SM = 75
ACTIVATION_DTYPES: tuple[str, ...] = ("bfloat16", "float16")
TILE_ROWS, TILE_COLUMNS = 256, 128
"""Humming pads a product to these. It stores less padding than that for the codes."""
SWITCH_OFF = "TRTLLM_QWEN35_HUMMING=0"
_SMALLEST_GROUP = 16
_FORMATS = (NVFP4, FP8_TENSOR, FP8_CHANNEL, FP8_BLOCK, INT4, INT8)


@dataclass(frozen=True)
class Product:
    """One rank's matrix product. Equal products share their compiled kernels."""

    format: Format
    rows: int
    columns: int
    group: int
    """How many columns share a scale; 0 for a whole row or more."""
    zero_points: bool
    experts: int
    """0 for a dense product."""

    def nbytes(self, dtype: str) -> int:
        codes = round_up(self.rows, 64) * round_up(self.columns, 32) * self.format.bits // 8
        groups = round_up(self.columns, TILE_COLUMNS) // self.group if self.group else 1
        scales = 0 if self.format is FP8_TENSOR else round_up(self.rows, TILE_ROWS) * groups
        scale_bytes = scales if self.format is NVFP4 else scales * DTYPE_BYTES[dtype]
        zero_bytes = scales * self.format.bits // 8 if self.zero_points else 0
        return (self.experts or 1) * (codes + scale_bytes + zero_bytes)

    def __str__(self) -> str:
        matrix = f"{self.format.name} {self.rows} x {self.columns}"
        return f"{self.experts} experts of {matrix}" if self.experts else matrix


def stored_group(linear: Linear) -> int:
    """How many columns share a scale in the checkpoint; 0 for a whole row or more."""
    if linear.format is FP8_BLOCK:
        return BLOCK
    return linear.group_size if linear.format.grouped else 0


def _product(parts: tuple[Linear, ...], rows: int, columns: int, experts: int) -> Product:
    """A scale is repeated, exactly, where a stored group is larger than a tile or is cut by a rank."""
    groups = [stored_group(part) for part in parts]
    group = math.gcd(*groups, columns, TILE_COLUMNS) if any(groups) else 0
    return Product(parts[0].format, rows, columns, group, any(part.zero_point for part in parts), experts)


def products(unit: Unit) -> tuple[Product, ...]:
    """One for a linear. For experts, gate and up together, and then down."""
    fused, *down = unit.matrices
    if not down:
        return (_product(unit.parts, *fused, 0),)
    return _product(unit.parts[:2], *fused, unit.copies), _product(unit.parts[2:3], *down[0], unit.copies)


def _takes_shape(product: Product) -> bool:
    return product.columns % 8 == 0 and (product.group == 0 or product.group >= _SMALLEST_GROUP)


class HummingKernel(Kernel):
    provider = Provider.HUMMING

    def applies(self, unit: Unit, target: Target) -> bool:
        on_the_cpu = target.embedded and target.gpu is None
        return not target.native and not on_the_cpu

    def obstacle(self, checkpoint: Checkpoint, unit: Unit, target: Target) -> Obstacle | None:
        if obstacle := common_obstacle(checkpoint, unit):
            return obstacle
        if unit.stored not in _FORMATS:
            return Obstacle(Reason.UNSUPPORTED, f"Humming is not set up for {unit.stored.name}")
        if target.gpu and target.gpu.sm < TURING_SM:
            return Obstacle(Reason.GPU, f"Humming needs Turing (SM{TURING_SM}) or later")
        # A host's own kernels take no other type either, which a check reports.
        if target.embedded and (dtype := target.dtype(checkpoint.config)) not in ACTIVATION_DTYPES:
            return Obstacle(Reason.UNSUPPORTED, f"Humming does not compute in {dtype}")
        if not all(map(_takes_shape, products(unit))):
            text = f"Humming needs whole groups of {_SMALLEST_GROUP} columns or more on each rank"
            return Obstacle(Reason.SHAPE, text)
        if not target.switches.humming:
            return Obstacle(Reason.SWITCHED_OFF, f"{SWITCH_OFF} turns Humming off")
        if unit.name in target.rejected:
            return Obstacle(Reason.REJECTED, "Humming's kernel failed its check on this GPU")
        return None

    def nbytes(self, unit: Unit, dtype: str) -> int:
        return sum(product.nbytes(dtype) for product in products(unit))
