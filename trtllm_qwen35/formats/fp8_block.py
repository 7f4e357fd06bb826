"""FP8 with a scale for each block of 128 x 128, as ModelOpt writes it and as Qwen's own releases do."""

from .fp8 import BLOCK, Fp8, blocks
from .linear import Leaves, Linear, Quantizer, Scheme
from .stored import TensorInfo

LABEL = "FP8_PB_WO"


class Fp8Block(Fp8):
    name = "block FP8"
    labels = (LABEL, "FP8_BLOCK_SCALES")
    roles = (*Fp8.roles, "weight_scale_inv")
    strategy = "block"

    def takes_scale(self, scale: TensorInfo, rows: int, columns: int) -> bool:
        return scale.shape in ((blocks(rows), 1, blocks(columns), 1), (blocks(rows), blocks(columns)))

    def recognise(self, name: str, rows: int, columns: int, leaves: Leaves) -> Linear | None:
        if "weight_scale" in leaves or "weight_scale_inv" not in leaves:
            return super().recognise(name, rows, columns, leaves)
        # Despite its name, Qwen's scale multiplies.
        renamed = {"weight": leaves["weight"], "weight_scale": leaves["weight_scale_inv"]}
        found = super().recognise(name, rows, columns, renamed)
        return found._replace(quantizer=Quantizer.QWEN_FP8) if found else None

    def scheme(self, label: str, group: int | None) -> Scheme:
        numbers = super().scheme(label, group)["weights"]
        return {"weights": numbers | {"strategy": self.strategy, "block_structure": [BLOCK, BLOCK]}}


FORMAT = Fp8Block()
