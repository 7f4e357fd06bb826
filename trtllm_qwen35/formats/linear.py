"""A stored linear layer, and the interface of the formats that it can have."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from enum import Enum
from typing import Any, NamedTuple

from .stored import FLOATS, TensorInfo

Leaves = dict[str, TensorInfo]
"""One module's tensors, by their roles: the last part of their names."""
Scheme = dict[str, Any]
"""An entry of `config_groups`, as ModelOpt and compressed-tensors write it."""


class Quantizer(Enum):
    """Whose conventions a file follows. The value is its `quant_method`."""

    MODELOPT = "modelopt"
    QWEN_FP8 = "fp8"
    COMPRESSED = "compressed-tensors"
    AWQ = "awq"
    GPTQ = "gptq"


class Format(ABC):
    """What a weight's numbers are. Each module of this package has one instance, named `FORMAT`."""

    name: str
    bits: int
    number_type = "float"
    labels: tuple[str, ...]
    """Each `quant_algo` that means this format."""
    weights: tuple[tuple[str, str], ...]
    """The role and dtype of the weight tensor, in each layout."""
    roles: tuple[str, ...]
    """The roles of all its tensors."""
    grouped = False
    """Whether a row has a scale for each group of columns."""

    @abstractmethod
    def recognise(self, name: str, rows: int, columns: int, leaves: Leaves) -> "Linear | None":
        """Returns the linear, or None if `leaves` are not this format at this size.

        The caller has found one of `weights` among them.
        """

    def required_roles(self, rows: int, leaves: Leaves) -> tuple[str, ...]:
        """The scales that the weight in `leaves` can't do without."""
        return ("weight_scale",)

    def tensor_scale(self, linear: "Linear") -> TensorInfo | None:
        """The one number that scales the whole weight, if there is one."""
        return None

    def label(self, linear: "Linear", declared: str) -> str:
        """The `quant_algo` of a linear. The declared one decides only what the tensors leave open."""
        return self.labels[0]

    def label_of_scheme(self, scheme: Scheme) -> str | None:
        """The label for one of compressed-tensors' groups, if that is in this format."""
        return None

    def scheme(self, label: str, group: int | None) -> Scheme:
        """Returns the entry of `config_groups` with which ModelOpt describes this format."""
        numbers: Scheme = {"dynamic": False, "num_bits": self.bits, "type": self.number_type}
        if self.grouped:
            numbers["group_size"] = group
        return {"weights": numbers}

    def compressed_scheme(self, linear: "Linear", scheme: Scheme) -> Scheme:
        """ModelOpt's scheme with what compressed-tensors needs besides."""
        return scheme | {"format": f"{self.number_type}-quantized"}

    def __reduce__(self) -> str:
        return "FORMAT"  # so that a copy is this same object

    def __repr__(self) -> str:
        return self.name


class Linear(NamedTuple):
    """A weight of `rows` outputs and `columns` inputs, with the scales that decode it."""

    name: str
    rows: int
    columns: int
    format: Format
    weight: TensorInfo
    weight_scale: TensorInfo | None = None
    weight_scale_2: TensorInfo | None = None
    input_scale: TensorInfo | None = None
    pre_quant_scale: TensorInfo | None = None
    quantizer: Quantizer = Quantizer.MODELOPT
    """Whose names and layout the tensors have. compressed-tensors' FP8 and unpacked INT8 have ModelOpt's."""
    zero_point: TensorInfo | None = None
    group_index: TensorInfo | None = None
    """The group of each column, which GPTQ's activation ordering shuffles."""
    weight_shape: TensorInfo | None = None
    input_zero_point: TensorInfo | None = None

    @property
    def tensors(self) -> list[TensorInfo]:
        return [field for field in self if type(field) is TensorInfo]

    @property
    def nbytes(self) -> int:
        return stored_bytes((self,))

    @property
    def tensor_scale(self) -> TensorInfo | None:
        return self.format.tensor_scale(self)

    @property
    def divides(self) -> bool:
        """Whether `weight_scale_2` and `input_scale` are stored as divisors, as in compressed-tensors."""
        return self.quantizer is Quantizer.COMPRESSED and self.weight_scale_2 is not None

    def factor(self, scale: float) -> float:
        """One of this linear's scalar scales, or a ratio of them, as a multiplier."""
        return 1 / scale if self.divides else scale

    @property
    def group_size(self) -> int:
        """How many columns share a scale, in a grouped format."""
        assert self.weight_scale is not None
        if len(self.weight_scale.shape) < 2:
            return self.columns
        transposed = self.quantizer in (Quantizer.AWQ, Quantizer.GPTQ)
        return self.columns // self.weight_scale.shape[0 if transposed else 1]


class QuantizedEmbedding(TensorInfo):
    """A quantized embedding, which no engine looks up as it is. It reads as the floats that it stands for."""

    linear: Linear

    @classmethod
    def of(cls, linear: Linear) -> "QuantizedEmbedding":
        weight, scale = linear.weight, linear.weight_scale
        dtype = scale.dtype if scale and scale.dtype in FLOATS else "BF16"
        shape = linear.rows, linear.columns
        table = cls(weight.name, weight.file, dtype, shape, weight.offset, linear.nbytes)
        table.linear = linear
        return table


class UniformExperts(tuple[Linear, ...]):
    """Gate, up and down of each expert, where all have tensors of the first one's types and shapes."""


def stored_bytes(linears: Iterable[Linear]) -> int:
    if isinstance(linears, UniformExperts):
        return stored_bytes(linears[:3]) * (len(linears) // 3)
    return sum([field.nbytes for linear in linears for field in linear if type(field) is TensorInfo])


def count_groups(scale: TensorInfo | None, rows: int, columns: int, axis: int = 1) -> int:
    """The number of groups, if `scale` has them on `axis` and a value for each row; else 0."""
    if scale is None or len(scale.shape) != 2 or scale.shape[1 - axis] != rows:
        return 0
    groups = scale.shape[axis]
    return groups if groups and columns % (2 * groups) == 0 else 0


def in_modelopt_names(stored: Format, name: str, rows: int, columns: int, leaves: Leaves) -> Linear | None:
    """Returns the linear whose weight and scales a format has checked.

    It returns None if an activation scale is misshapen.
    """
    input_scale, smoothing = leaves.get("input_scale"), leaves.get("pre_quant_scale")
    if input_scale and not input_scale.is_scalar:
        return None
    if smoothing and (smoothing.shape != (columns,) or smoothing.dtype not in FLOATS):
        return None
    scale, scale_2 = leaves.get("weight_scale"), leaves.get("weight_scale_2")
    return Linear(name, rows, columns, stored, leaves["weight"], scale, scale_2, input_scale, smoothing)


MODELOPT_ROLES = ("weight", "weight_scale", "weight_scale_2", "input_scale", "pre_quant_scale")
