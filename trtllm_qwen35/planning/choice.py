"""Which kernel a module got, and why it got no better one."""

from dataclasses import dataclass
from enum import Enum, auto


class Provider(Enum):
    """Whose kernel runs a module's GEMM. The value is what `check` prints."""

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


@dataclass(frozen=True)
class KernelChoice:
    provider: Provider = Provider.UNQUANTIZED
    label: str = ""
    """The kernel's name, as `check` prints it."""
    nbytes: int = 0
    """The size of the module's weights on one rank, without scalar scales."""

    @property
    def keeps_packed(self) -> bool:
        return self.provider not in (Provider.UNQUANTIZED, Provider.DEQUANTIZED)
