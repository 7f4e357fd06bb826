"""A kernel, as the planner sees it. A quantized module gets its engine's first kernel that takes it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace

from ..checkpoint import Checkpoint
from ..formats import PLAIN
from ..hosts.options.values import DTYPE_BYTES
from .choice import KernelChoice, Obstacle, Provider
from .modules import ModuleSpec
from .target import Target


class Kernel(ABC):
    provider: Provider

    @abstractmethod
    def obstacle(self, checkpoint: Checkpoint, module: ModuleSpec, target: Target) -> Obstacle | None:
        """Returns the reason why this kernel can't run the module, or None if it can."""

    @abstractmethod
    def nbytes(self, module: ModuleSpec, dtype: str) -> int:
        """Returns the size of the module's weights on one rank, without scalar scales."""

    def describe(self, module: ModuleSpec) -> str:
        return f"{self.provider.value} {module.stored.name}"


def choose_kernel(
    kernels: Iterable[Kernel], checkpoint: Checkpoint, module: ModuleSpec, target: Target
) -> ModuleSpec:
    """A module that no kernel takes is dequantized, and runs as an ordinary GEMM."""
    dtype, obstacles = target.dtype(checkpoint.config), []
    for kernel in () if module.stored is PLAIN else kernels:
        if (obstacle := kernel.obstacle(checkpoint, module, target)) is None:
            choice = KernelChoice(kernel.provider, kernel.describe(module), kernel.nbytes(module, dtype))
            break
        obstacles.append(obstacle)
    else:
        provider = Provider.UNQUANTIZED if module.stored is PLAIN else Provider.DEQUANTIZED
        choice = KernelChoice(provider, provider.value, module.num_weights * DTYPE_BYTES[dtype])
    return replace(module, kernel=choice, obstacles=tuple(dict.fromkeys(obstacles)))


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
