"""FP8 with one scale for the whole weight."""

from . import fp8_block
from .fp8 import BLOCK, Fp8
from .linear import Linear, Scheme
from .stored import TensorInfo

LABEL = "FP8"


class Fp8Tensor(Fp8):
    name = "FP8"
    labels = (LABEL,)
    strategy = "tensor"

    def takes_scale(self, scale: TensorInfo, rows: int, columns: int) -> bool:
        return scale.is_scalar

    def tensor_scale(self, linear: Linear) -> TensorInfo | None:
        return linear.weight_scale

    def label(self, linear: Linear, declared: str) -> str:
        """A block-scaled weight that fits in one block is also saved with a scalar scale."""
        one_block = max(linear.rows, linear.columns) <= BLOCK
        return fp8_block.LABEL if one_block and declared in fp8_block.FORMAT.labels else LABEL

    def scheme(self, label: str, group: int | None) -> Scheme:
        numbers = super().scheme(label, group)["weights"]
        return {"weights": numbers, "input_activations": numbers}


FORMAT = Fp8Tensor()
