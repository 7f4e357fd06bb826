"""A tensor of a GGUF file, and where its bytes come from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

import numpy as np

from ....checkpoint.arrays import Arrays
from ....checkpoint.shards import valid_scale
from ....formats import Linear
from ..kernels import GgufType
from .blocks import Rounding
from .rows import Rows


@dataclass(frozen=True)
class Tensor:
    name: str
    kind: GgufType
    shape: tuple[int, ...]
    runs: Callable[[], Iterator[np.ndarray]]
    """Yields the tensor's bytes, a piece at a time."""
    source: Linear | None = None
    rounding: Rounding = field(default_factory=Rounding)
    """The rounding error, which is known once `runs` is used up."""

    @cached_property
    def nbytes(self) -> int:
        return self.kind.nbytes(prod(self.shape))


def floats(name: str, values: np.ndarray) -> Tensor:
    data = np.ascontiguousarray(values, np.float32)
    return Tensor(name, GgufType.F32, data.shape, lambda: iter([data]))


def _tensor_scale(linear: Linear, arrays: Arrays) -> float:
    assert linear.tensor_scale is not None
    return linear.factor(valid_scale(linear.tensor_scale, arrays.floats(linear.tensor_scale).item()))


def matrix(
    name: str,
    parts: Sequence[Linear],
    kind: GgufType,
    arrays: Arrays,
    *,
    shape: tuple[int, ...] | None = None,
    row_order: np.ndarray | None = None,
    column_order: np.ndarray | None = None,
) -> Iterator[Tensor]:
    """Yields the stacked parts as `name.weight`, and for NVFP4 their tensor scales as `name.scale`.

    `row_order` permutes the rows, and `column_order` permutes equal runs of columns.
    """
    rounding = Rounding()

    def runs() -> Iterator[np.ndarray]:
        for part in parts:
            rows = Rows(part, kind, arrays, column_order, rounding).packed()
            yield from rows if row_order is None else [np.concatenate(list(rows))[row_order]]

    yield Tensor(f"{name}.weight", kind, shape or (parts[0].rows, parts[0].columns), runs, parts[0], rounding)
    if kind is GgufType.NVFP4:
        yield floats(f"{name}.scale", np.array([_tensor_scale(part, arrays) for part in parts]))
