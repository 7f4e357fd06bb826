"""What a row of the kernel table is."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

from ..checkpoint import Checkpoint
from ..hosts.options.values import DTYPE_BYTES
from .target import Target

if TYPE_CHECKING:
    from .units import Unit


class Provider(Enum):
    """Who multiplies. The value is what `check` prints."""

    UNQUANTIZED = "unquantized"
    HOST = "host"
    HUMMING = "Humming"
    LLAMA_CPP = "llama.cpp"
    DECODED = "decoded at each step"
    DEQUANTIZED = "dequantized"


class Reason(Enum):
    UNSUPPORTED = auto()
    """The kernel does not take this format or this kind of layer."""
    GPU = auto()
    SHAPE = auto()
    WEIGHT_ONLY = auto()
    """The host's NVFP4 kernel would take it with 4-bit activations."""
    SWITCHED_OFF = auto()
    REJECTED = auto()
    """The kernel failed its check at load."""
    NEEDS_CONVERT = auto()
    """A native host loads it only after `convert` has decoded it."""


@dataclass(frozen=True)
class Obstacle:
    reason: Reason
    text: str


class Kernel(ABC):
    provider: Provider
    keeps_packed = True

    @abstractmethod
    def applies(self, unit: "Unit", target: Target) -> bool:
        """Whether this row is meant for the unit's engine and format. If not, it is passed in silence."""

    @abstractmethod
    def obstacle(self, checkpoint: Checkpoint, unit: "Unit", target: Target) -> Obstacle | None:
        """Why it can't run the unit."""

    @abstractmethod
    def nbytes(self, unit: "Unit", dtype: str) -> int:
        """On one rank, without scalar scales."""

    def describe(self, unit: "Unit") -> str:
        return f"{self.provider.value} {unit.stored.name}" if self.keeps_packed else self.provider.value


class PlainProduct(Kernel):
    """An ordinary matrix product, in the model's dtype. It takes every unit."""

    keeps_packed = False

    def __init__(self, provider: Provider) -> None:
        self.provider = provider

    def applies(self, unit: "Unit", target: Target) -> bool:
        return True

    def obstacle(self, checkpoint: Checkpoint, unit: "Unit", target: Target) -> None:
        return None

    def nbytes(self, unit: "Unit", dtype: str) -> int:
        return unit.copies * sum(rows * columns for rows, columns in unit.matrices) * DTYPE_BYTES[dtype]


UNQUANTIZED = PlainProduct(Provider.UNQUANTIZED)
DEQUANTIZED = PlainProduct(Provider.DEQUANTIZED)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
