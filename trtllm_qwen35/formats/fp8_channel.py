"""FP8 with a scale for each row."""

from .fp8 import Fp8
from .linear import Scheme
from .stored import TensorInfo

LABEL = "FP8_PER_CHANNEL_PER_TOKEN"


class Fp8Channel(Fp8):
    name = "per-channel FP8"
    labels = (LABEL,)
    strategy = "channel"

    def takes_scale(self, scale: TensorInfo, rows: int, columns: int) -> bool:
        return scale.shape in ((rows,), (rows, 1))

    def scheme(self, label: str, group: int | None) -> Scheme:
        numbers = super().scheme(label, group)["weights"]
        inputs = numbers | {"dynamic": True, "strategy": "token"}
        return {"weights": numbers | {"strategy": self.strategy}, "input_activations": inputs}


FORMAT = Fp8Channel()
