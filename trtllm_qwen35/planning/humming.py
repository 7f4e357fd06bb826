"""Humming's weight-only kernels, and how a module's weights are laid out for them."""

import math
from dataclasses import dataclass

from ..checkpoint import Checkpoint
from ..formats import FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR, INT4, INT8, NVFP4, Format, Linear
from ..formats.fp8 import BLOCK
from ..hosts.options.values import DTYPE_BYTES
from .choice import Obstacle, Provider, Reason
from .kernel import Kernel, round_up
from .modules import ModuleSpec
from .obstacles import common_obstacle
from .target import Target

TURING_SM = 75
ACTIVATION_DTYPES: tuple[str, ...] = ("bfloat16", "float16")
TILE_ROWS, TILE_COLUMNS = 256, 128
"""Humming pads a GEMM to these. It stores less padding than that for the codes."""
SWITCH_OFF = "TRTLLM_QWEN35_HUMMING=0"
_SMALLEST_GROUP = 16
_FORMATS = (NVFP4, FP8_TENSOR, FP8_CHANNEL, FP8_BLOCK, INT4, INT8)


@dataclass(frozen=True)
class GemmSpec:
    """One rank's GEMM. Equal GEMMs share their compiled kernels."""

    format: Format
    rows: int
    columns: int
    group: int
    """How many columns share a scale; 0 for a whole row or more."""
    zero_points: bool
    experts: int
    """The number of experts, or 0 for a dense GEMM."""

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
    """Returns how many columns share a scale in the checkpoint, or 0 for a whole row or more."""
    if linear.format is FP8_BLOCK:
        return BLOCK
    return linear.group_size if linear.format.grouped else 0


def _gemm_spec(parts: tuple[Linear, ...], rows: int, columns: int, experts: int) -> GemmSpec:
    """A scale is repeated, exactly, where a stored group is larger than a tile or is cut by a rank."""
    groups = [stored_group(part) for part in parts]
    group = math.gcd(*groups, columns, TILE_COLUMNS) if any(groups) else 0
    return GemmSpec(parts[0].format, rows, columns, group, any(part.zero_point for part in parts), experts)


def gemm_specs(module: ModuleSpec) -> tuple[GemmSpec, ...]:
    """A linear has one GEMM. Experts have one for gate and up together, and one for down."""
    fused, *down = module.matrices
    if not down:
        return (_gemm_spec(module.parts, *fused, 0),)
    gate_up = _gemm_spec(module.parts[:2], *fused, module.copies)
    return gate_up, _gemm_spec(module.parts[2:3], *down[0], module.copies)


def _takes_shape(gemm_spec: GemmSpec) -> bool:
    return gemm_spec.columns % 8 == 0 and (gemm_spec.group == 0 or gemm_spec.group >= _SMALLEST_GROUP)


class HummingKernel(Kernel):
    provider = Provider.HUMMING

    def __init__(self, *, checks_dtype: bool = False) -> None:
        """On a host, a check reports the dtype instead, since the host's kernels take only 16 bits too."""
        self._checks_dtype = checks_dtype

    def obstacle(self, checkpoint: Checkpoint, module: ModuleSpec, target: Target) -> Obstacle | None:
        if obstacle := common_obstacle(checkpoint, module):
            return obstacle
        if module.stored not in _FORMATS:
            return Obstacle(Reason.UNSUPPORTED, f"Humming is not set up for {module.stored.name}")
        if target.gpu and target.gpu.sm < TURING_SM:
            return Obstacle(Reason.GPU, f"Humming needs Turing (SM{TURING_SM}) or later")
        if self._checks_dtype and (dtype := target.dtype(checkpoint.config)) not in ACTIVATION_DTYPES:
            return Obstacle(Reason.UNSUPPORTED, f"Humming does not compute in {dtype}")
        if not all(map(_takes_shape, gemm_specs(module))):
            text = f"Humming needs whole groups of {_SMALLEST_GROUP} columns or more on each rank"
            return Obstacle(Reason.SHAPE, text)
        if not target.switches.humming:
            return Obstacle(Reason.SWITCHED_OFF, f"{SWITCH_OFF} turns Humming off")
        if module.name in target.rejected:
            return Obstacle(Reason.REJECTED, "Humming's kernel failed its check on this GPU")
        return None

    def nbytes(self, module: ModuleSpec, dtype: str) -> int:
        return sum(gemm_spec.nbytes(dtype) for gemm_spec in gemm_specs(module))
