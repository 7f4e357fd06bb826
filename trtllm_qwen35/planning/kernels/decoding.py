"""The embedded engine's last resort: weights stay as stored, and each step decodes them."""

import functools
from math import prod

from ...checkpoint import Checkpoint
from ...formats import stored_bytes
from ...hosts.options.values import DTYPE_BYTES
from ..embedded import WEIGHT_SHARE
from ..kernel import Kernel, Obstacle, Provider, Reason
from ..target import Target
from ..units import Kind, Unit
from .common import MIXED_FORMATS, ROUTER


@functools.lru_cache(maxsize=1)
def _num_parameters(checkpoint: Checkpoint) -> int:
    count = sum(linear.rows * linear.columns for linear in checkpoint.all_linears())
    return count + sum(prod(tensor.shape) for tensor in checkpoint.tensors.plain.values())


class DecodeEachStep(Kernel):
    provider = Provider.DECODED

    def applies(self, unit: Unit, target: Target) -> bool:
        return target.embedded

    def obstacle(self, checkpoint: Checkpoint, unit: Unit, target: Target) -> Obstacle | None:
        """It is slow, so it is used only where the dequantized model would not fit."""
        dequantized = _num_parameters(checkpoint) * DTYPE_BYTES[target.dtype(checkpoint.config)]
        gpu, count = target.gpu, target.options.tp_size
        if gpu is None or dequantized <= WEIGHT_SHARE * gpu.memory_bytes * count:
            return Obstacle(Reason.UNSUPPORTED, "the embedded engine computes with unquantized weights")
        if unit.kind is Kind.REPLICATED:
            return ROUTER
        return MIXED_FORMATS if len({part.format for part in unit.unlike_parts}) > 1 else None

    def nbytes(self, unit: Unit, dtype: str) -> int:
        return stored_bytes(unit.parts)

    def describe(self, unit: Unit) -> str:
        return f"{unit.stored.name}, {self.provider.value}"
