"""A classic host's own kernels. Their limits are for one rank, and were read from its C++."""

from dataclasses import dataclass

from ...checkpoint import Checkpoint
from ...checkpoint.layout import LM_HEAD
from ...formats import FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR, INT4, NVFP4, Linear, nvfp4
from ...formats.fp8 import BLOCK, blocks
from ...hosts.options.values import Backend
from ...planning.choice import Obstacle, Provider, Reason
from ...planning.humming import HummingKernel
from ...planning.kernel import Kernel, round_up
from ...planning.modules import ModuleSpec, ParallelStyle
from ...planning.obstacles import common_obstacle
from ...planning.target import Target


@dataclass(frozen=True)
class Limits:
    sms: tuple[int, ...]
    rows: int
    """Rows and columns must be multiples of these. For experts they are width and hidden size."""
    columns: int


_BLACKWELL = (100, 103, 120, 121)
_LINEARS = {
    FP8_TENSOR: Limits((89, 90, *_BLACKWELL), 16, 16),
    FP8_CHANNEL: Limits((89, 90, 120, 121), 16, 16),
    # Later hosts have one for SM120, but it re-encodes the weights to power-of-two scales.
    FP8_BLOCK: Limits((89, 90, 100, 103), BLOCK, BLOCK),
    NVFP4: Limits(_BLACKWELL, 32, 32),
    INT4: Limits((80, 86, 87, 89, 90), 64, 64),
}
_EXPERTS = {
    FP8_TENSOR: _LINEARS[FP8_TENSOR],
    FP8_BLOCK: Limits((90,), BLOCK, BLOCK),
    NVFP4: Limits(_BLACKWELL, 64, 128),
}
_BLOCK_EXPERTS_ON_SM100 = Limits((100, 103), BLOCK, BLOCK)
_INT4_GROUPS = (64, 128)
_ON_AUTODEPLOY = (FP8_TENSOR, NVFP4)


def is_weight_only_nvfp4(checkpoint: Checkpoint, linear: Linear) -> bool:
    return linear.format is NVFP4 and nvfp4.is_weight_only(linear, checkpoint.metadata.declared(linear.name))


def _limits(module: ModuleSpec, target: Target) -> Limits | None:
    if target.backend is Backend.AUTODEPLOY and module.stored not in _ON_AUTODEPLOY:
        return None
    if not module.is_experts:
        return _LINEARS.get(module.stored)
    if module.stored is FP8_BLOCK and target.options.moe_backend in ("TRTLLM", "DEEPGEMM"):
        return _BLOCK_EXPERTS_ON_SM100
    return _EXPERTS.get(module.stored)


def _fits(checkpoint: Checkpoint, module: ModuleSpec, limits: Limits) -> bool:
    config, rows, columns = checkpoint.config, [rows for rows, _ in module.shapes], module.shapes[0][1]
    if module.is_experts:
        rows = rows[:1]
    elif module.stored is not FP8_BLOCK:
        rows = [sum(rows)]
    elif module.style is ParallelStyle.IN_PROJ_QKVZ:  # Interleaving moves heads, which must not cut a block.
        rows = [config.linear_key_head_dim, config.linear_value_head_dim]
    elif module.style is ParallelStyle.IN_PROJ_BA:
        rows = [1]
    return columns % limits.columns == 0 and all(count % limits.rows == 0 for count in rows)


def _format_obstacle(checkpoint: Checkpoint, module: ModuleSpec, target: Target) -> Obstacle | None:
    needs_input_scales = module.is_experts and module.stored is not FP8_BLOCK
    if needs_input_scales and not all(part.input_scale for part in module.unlike_parts):
        text = "the host's expert kernels need activation scales, which the checkpoint lacks"
        return Obstacle(Reason.UNSUPPORTED, text)
    if module.stored is INT4:
        group, *others = {part.group_size for part in module.unlike_parts}
        if others or group not in _INT4_GROUPS or module.shapes[0][1] % group:
            return Obstacle(Reason.SHAPE, "the host's INT4 kernel needs whole groups of 64 or 128")
    if module.stored is NVFP4:
        if any(part.group_size % nvfp4.GROUP for part in module.unlike_parts):
            return Obstacle(Reason.SHAPE, f"the host's NVFP4 kernel needs groups of {nvfp4.GROUP}")
        weight_only = any(is_weight_only_nvfp4(checkpoint, part) for part in module.distinct_parts)
        if weight_only and not target.switches.w4a4:
            return Obstacle(Reason.WEIGHT_ONLY, "the host has no weight-only NVFP4 kernel")
    return None


def _matrix_bytes(module: ModuleSpec, rows: int, columns: int) -> int:
    if module.stored is NVFP4:
        return rows * columns // 2 + round_up(rows, 128) * round_up(columns // nvfp4.GROUP, 4)
    if module.stored is INT4:  # scales and zero points both have the model's 16-bit type
        per_group = 4 if any(part.zero_point for part in module.distinct_parts) else 2
        return rows * columns // 2 + per_group * rows * (columns // module.parts[0].group_size)
    scales = {FP8_CHANNEL: rows, FP8_BLOCK: blocks(rows) * blocks(columns)}
    return rows * columns + 4 * scales.get(module.stored, 0)


class HostKernel(Kernel):
    provider = Provider.HOST

    def obstacle(self, checkpoint: Checkpoint, module: ModuleSpec, target: Target) -> Obstacle | None:
        if obstacle := common_obstacle(checkpoint, module):
            return obstacle
        if module.name == LM_HEAD:
            return Obstacle(Reason.UNSUPPORTED, "the host runs lm_head only unquantized")
        limits = _limits(module, target)
        label = f"{module.stored.name} experts" if module.is_experts else module.stored.name
        if limits is None:
            return Obstacle(Reason.UNSUPPORTED, f"this backend of the host has no kernel for {label}")
        if target.gpu and target.gpu.sm not in limits.sms:
            return Obstacle(Reason.GPU, f"the host has no exact kernel for {label} on SM{target.gpu.sm}")
        if not _fits(checkpoint, module, limits):
            return Obstacle(Reason.SHAPE, f"the host's {module.stored.name} kernel does not take their shape")
        return _format_obstacle(checkpoint, module, target)

    def nbytes(self, module: ModuleSpec, dtype: str) -> int:
        return module.copies * sum(_matrix_bytes(module, *shape) for shape in module.matrices)


OUR_KERNELS = (HostKernel(), HummingKernel())
"""The kernels of our model, on both of the host's backends."""
