"""What the three FP8 formats share. They differ in the shape of their scale."""

from abc import abstractmethod

from .linear import MODELOPT_ROLES, Format, Leaves, Linear, Scheme, in_modelopt_names
from .stored import FLOATS, TensorInfo

BLOCK = 128


def blocks(length: int) -> int:
    return -(-length // BLOCK)


class Fp8(Format):
    bits = 8
    weights = (("weight", "F8_E4M3"),)
    roles: tuple[str, ...] = MODELOPT_ROLES
    strategy: str
    """compressed-tensors' word for the shape of the scale."""

    @abstractmethod
    def takes_scale(self, scale: TensorInfo, rows: int, columns: int) -> bool: ...

    def recognise(self, name: str, rows: int, columns: int, leaves: Leaves) -> Linear | None:
        scale = leaves.get("weight_scale")
        if leaves["weight"].shape != (rows, columns) or scale is None or "weight_scale_2" in leaves:
            return None
        if scale.dtype not in FLOATS or not self.takes_scale(scale, rows, columns):
            return None
        return in_modelopt_names(self, name, rows, columns, leaves)

    def required_roles(self, rows: int, leaves: Leaves) -> tuple[str, ...]:
        return () if "weight_scale_inv" in leaves else ("weight_scale",)

    def label_of_scheme(self, scheme: Scheme) -> str | None:
        weights = scheme["weights"]
        usual_block = weights.get("block_structure") in (None, [BLOCK, BLOCK])
        return self.labels[0] if weights.get("strategy") == self.strategy and usual_block else None
