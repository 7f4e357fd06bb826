"""The embedded engine's last resort: weights stay as stored, and each step decodes them."""

from ...checkpoint import Checkpoint
from ...formats import stored_bytes
from ...hosts.options.values import DTYPE_BYTES
from ...planning.choice import Obstacle, Provider, Reason
from ...planning.kernel import Kernel
from ...planning.modules import ModuleSpec, ParallelStyle
from ...planning.obstacles import MIXED_FORMATS, ROUTER
from ...planning.target import Target
from .spreading import WEIGHT_SHARE


class DecodeEachStep(Kernel):
    provider = Provider.DECODED

    def obstacle(self, checkpoint: Checkpoint, module: ModuleSpec, target: Target) -> Obstacle | None:
        """Decoding at each step is slow, so it is used only where the dequantized model would not fit."""
        dequantized = checkpoint.num_parameters * DTYPE_BYTES[target.dtype(checkpoint.config)]
        gpu, count = target.gpu, target.options.tp_size
        if gpu is None or dequantized <= WEIGHT_SHARE * gpu.memory_bytes * count:
            return Obstacle(Reason.UNSUPPORTED, "the embedded engine computes with unquantized weights")
        if module.style is ParallelStyle.REPLICATED:
            return ROUTER
        return MIXED_FORMATS if len({part.format for part in module.unlike_parts}) > 1 else None

    def nbytes(self, module: ModuleSpec, dtype: str) -> int:
        return stored_bytes(module.parts)

    def describe(self, module: ModuleSpec) -> str:
        return f"{module.stored.name}, {self.provider.value}"
