"""Activation scales for the linears that calibration never reached, such as a rarely routed expert."""

from collections.abc import Iterator
from dataclasses import replace

from ...checkpoint import Checkpoint
from ...checkpoint.shards import read_scalar
from ...formats import Linear
from ...hosts.options.values import Backend, Options
from ...planning.units import Kind, group_units


def _sharing_a_scale(checkpoint: Checkpoint) -> Iterator[tuple[Linear, ...]]:
    """The host gives each such group one activation scale: the largest of its members'."""
    for unit in group_units(checkpoint, Backend.PYTORCH, Options()):
        if unit.kind is Kind.EXPERTS:
            yield unit.parts[0::3] + unit.parts[1::3]
            yield unit.parts[2::3]
        else:
            yield unit.parts


def with_input_scales(checkpoint: Checkpoint) -> tuple[Checkpoint, tuple[str, ...]]:
    """The checkpoint with that scale wherever a member has none, and those members' names."""
    filled: dict[str, Linear] = {}
    for group in _sharing_a_scale(checkpoint):
        scales = [part.input_scale for part in group if part.input_scale]
        alike = len({(part.format, part.divides) for part in group}) == 1
        if alike and 0 < len(scales) < len(group):
            largest = scales[0]
            if not checkpoint.headers_only:
                largest = max(scales, key=lambda scale: group[0].factor(read_scalar(scale)))
            filled |= {
                part.name: part._replace(input_scale=largest) for part in group if not part.input_scale
            }
    if not filled:
        return checkpoint, ()
    tensors = checkpoint.tensors
    linears = {name: filled.get(name, linear) for name, linear in tensors.linears.items()}
    experts = {stem: tuple(filled.get(p.name, p) for p in parts) for stem, parts in tensors.experts.items()}
    return replace(checkpoint, tensors=replace(tensors, linears=linears, experts=experts)), tuple(filled)
