"""The kernel table. A quantized unit gets the first row that takes it."""

from dataclasses import replace

from ...checkpoint import Checkpoint
from ...formats import PLAIN
from ..kernel import DEQUANTIZED, Kernel, Obstacle
from ..target import Target
from ..units import Unit
from .decoding import DecodeEachStep
from .host import HostKernel
from .humming import HummingKernel
from .llama_cpp import GgufKernel, GgufType
from .native import NativeKernel

KERNELS: tuple[Kernel, ...] = (
    *map(GgufKernel, GgufType),
    NativeKernel(),
    HostKernel(),
    HummingKernel(),
    DecodeEachStep(),
    DEQUANTIZED,
)


def choose_kernel(checkpoint: Checkpoint, unit: Unit, target: Target) -> Unit:
    if unit.stored is PLAIN:
        return unit
    obstacles: list[Obstacle] = []
    for kernel in KERNELS:
        if not kernel.applies(unit, target):
            continue
        obstacle = kernel.obstacle(checkpoint, unit, target)
        if obstacle is None:
            break
        if obstacle not in obstacles:
            obstacles.append(obstacle)
    return replace(unit, kernel=kernel, obstacles=tuple(obstacles))
