"""The load plan: for each module, its kernel and its scales."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Flag, auto

from ..checkpoint import Checkpoint
from ..checkpoint.inventory import Inventory
from ..checkpoint.shards import read_scalar
from ..formats import Stored
from ..hosts.options.values import Backend
from . import kv_cache
from .kernel import Provider
from .kernels import choose_kernel
from .target import Target
from .units import Kind, Unit, group_units
from .vision import why_no_images


class Engine(Flag):
    """Whose model runs, and on what."""

    PYTORCH = auto()
    AUTODEPLOY = auto()
    EMBEDDED = auto()
    LLAMA_CPP = auto()
    NATIVE_PYTORCH = auto()
    NATIVE_AUTODEPLOY = auto()


@dataclass(frozen=True, eq=False)
class Plan:
    checkpoint: Checkpoint
    target: Target
    units: tuple[Unit, ...]

    @property
    def engine(self) -> Engine:
        if self.target.embedded:
            return Engine.EMBEDDED
        if self.target.backend is Backend.LLAMA_CPP:
            return Engine.LLAMA_CPP
        if self.target.backend is Backend.PYTORCH:
            return Engine.NATIVE_PYTORCH if self.target.native else Engine.PYTORCH
        has_its_own = self.target.host.autodeploy_moe and self.checkpoint.config.num_experts
        return Engine.NATIVE_AUTODEPLOY if has_its_own else Engine.AUTODEPLOY

    def units_of(self, provider: Provider) -> list[Unit]:
        return [unit for unit in self.units if unit.kernel.provider is provider]

    @property
    def dtype(self) -> str:
        return self.target.dtype(self.checkpoint.config)

    @property
    def state_dtype(self) -> str:
        chosen = self.target.options.state_dtype
        return self.dtype if chosen == "auto" else chosen

    @property
    def loads_vision(self) -> bool:
        if self.target.native:
            return (
                self.checkpoint.has_vision and self.target.host.vision and self.target.options.native_vision
            )
        return why_no_images(self.checkpoint, self.target) is None

    @property
    def loads_mtp(self) -> bool:
        return _loads_mtp(self.checkpoint, self.target)

    @property
    def plain_tensors(self) -> dict[str, Stored]:
        """What is loaded beside the units."""
        return {name: t for part in _parts(self.checkpoint, self.target) for name, t in part.plain.items()}

    @property
    def fp8_kv_cache(self) -> bool:
        """A native host takes what is asked, even where that can't work."""
        asked = kv_cache.asks_for_fp8(self.checkpoint, self.target.options)
        if not asked or not self.target.on_host:
            return False
        return self.target.native or not kv_cache.why_no_fp8(self.target)


def _loads_mtp(checkpoint: Checkpoint, target: Target) -> bool:
    return target.backend is Backend.PYTORCH and target.options.speculation == "MTP" and checkpoint.has_mtp


def _parts(checkpoint: Checkpoint, target: Target) -> list[Inventory]:
    """The text model, and the MTP head where it is we who run it."""
    if _loads_mtp(checkpoint, target) and not target.native:
        return [checkpoint.tensors, checkpoint.mtp_tensors]
    return [checkpoint.tensors]


def with_scales(unit: Unit, read: Callable[[Stored], float]) -> Unit:
    """A kernel takes one scale where fused parts may each have their own.

    The host would re-encode the weights to the largest. We keep their bytes, and multiply each
    part's outputs by what its scale lacks.
    """
    scales = [read(scale) for part in unit.parts if (scale := part.tensor_scale)]
    if not scales:
        return unit
    inputs = [read(part.input_scale) for part in unit.parts if part.input_scale]
    return replace(
        unit,
        weight_scale=scales[0],
        input_scale=max(inputs, key=unit.parts[0].factor) if len(inputs) == len(scales) else None,
        output_factors=tuple(scale / scales[0] for scale in scales) if len(set(scales)) > 1 else (),
    )


def _decide(checkpoint: Checkpoint, unit: Unit, target: Target) -> Unit:
    unit = choose_kernel(checkpoint, unit, target)
    if not unit.kernel.keeps_packed or unit.kind is Kind.EXPERTS:
        return unit
    return with_scales(unit, (lambda _: 1.0) if checkpoint.headers_only else read_scalar)


def _fold_up_into_down(units: dict[str, Unit]) -> None:
    """An MLP is linear in `up`, so its factor can move to `down_proj`'s scale, where it is free."""
    for gate_up in [unit for unit in units.values() if unit.kind is Kind.GATE_UP and unit.output_factors]:
        down = units[gate_up.name.replace("gate_up_proj", "down_proj")]
        if down.weight_scale is not None:
            factor = gate_up.output_factors[1]
            units[gate_up.name] = replace(gate_up, output_factors=())
            units[down.name] = replace(
                down,
                weight_scale=down.weight_scale * factor,
                input_scale=down.input_scale and down.input_scale / factor,
            )


def make_plan(checkpoint: Checkpoint, target: Target) -> Plan:
    units = {
        unit.name: _decide(checkpoint, unit, target)
        for tensors in _parts(checkpoint, target)
        for unit in group_units(checkpoint, target.backend, target.options, tensors)
    }
    _fold_up_into_down(units)
    return Plan(checkpoint, target, tuple(units.values()))
