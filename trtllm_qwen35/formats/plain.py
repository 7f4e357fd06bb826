"""Unquantized weights."""

from .linear import MODELOPT_ROLES, Format, Leaves, Linear, QuantizedEmbedding, in_modelopt_names
from .stored import FLOATS, TensorInfo


class Plain(Format):
    name = "unquantized"
    bits = 16
    labels = ()
    weights = tuple(("weight", dtype) for dtype in FLOATS)
    roles = MODELOPT_ROLES

    def recognise(self, name: str, rows: int, columns: int, leaves: Leaves) -> Linear | None:
        has_scale = "weight_scale" in leaves or "weight_scale_2" in leaves
        if leaves["weight"].shape != (rows, columns) or has_scale:
            return None
        return in_modelopt_names(self, name, rows, columns, leaves)

    def required_roles(self, rows: int, leaves: Leaves) -> tuple[str, ...]:
        return ()

    def label(self, linear: Linear, declared: str) -> str:
        return ""


FORMAT = Plain()


def as_linear(name: str, matrix: TensorInfo) -> Linear:
    """Returns the embedding table as a linear."""
    rows, columns = matrix.shape
    if isinstance(matrix, QuantizedEmbedding):
        return matrix.linear
    return Linear(name, rows, columns, FORMAT, matrix)
