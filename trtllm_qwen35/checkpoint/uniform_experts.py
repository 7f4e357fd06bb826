"""The usual layer of experts, in which each is stored as the first is. Only that one needs recognising."""

from collections.abc import Iterable
from itertools import chain, repeat
from operator import add, attrgetter

from ..formats import ROLES, Linear, TensorInfo, UniformExperts, recognise
from . import layout
from .config import TextConfig
from .names import canonical

_FIRST = ".experts.0.gate_proj."
_KIND = attrgetter("dtype", "shape")


def _stack(
    by_name: dict[str, TensorInfo], stem: str, numbers: list[str], part: str, rows: int, columns: int
) -> list[Linear]:
    """One projection of every expert, taken out of `by_name`. Raises LookupError unless they are alike."""
    leaves = {role: by_name[name] for role in ROLES if (name := f"{stem}.0.{part}.{role}") in by_name}
    first = recognise("", rows, columns, leaves)
    if first is None:
        raise LookupError
    modules, name = [f"{stem}.{number}.{part}." for number in numbers], canonical(stem)
    fields: list[Iterable[object]] = [[f"{name}.{number}.{part}" for number in numbers]]
    for field in first[1:]:
        if isinstance(field, TensorInfo):
            role = field.name.rpartition(".")[2]
            tensors = list(map(by_name.pop, map(add, modules, repeat(role))))
            if set(map(_KIND, tensors)) != {_KIND(field)}:
                raise LookupError
            fields.append(tensors)
        else:
            fields.append(repeat(field))
    return list(map(tuple.__new__, repeat(Linear), zip(*fields, strict=False)))


def split_alike_experts(
    config: TextConfig, tensors: list[TensorInfo]
) -> tuple[dict[str, UniformExperts], list[TensorInfo]]:
    """Returns the layers of uniform experts by canonical name, and the other tensors.

    If anything is unexpected, no layer counts as uniform.
    """
    if not config.num_experts:
        return {}, tensors
    by_name = dict(zip(map(attrgetter("name"), tensors), tensors, strict=True))
    stems = dict.fromkeys(name.partition(_FIRST)[0] + ".experts" for name in by_name if _FIRST in name)
    layers = {f"model.layers.{index}.mlp.experts" for index in range(config.num_hidden_layers)}
    numbers = list(map(str, range(config.num_experts)))
    found: dict[str, UniformExperts] = {}
    if len(by_name) != len(tensors):
        return {}, tensors
    try:
        for stem in stems:
            if canonical(stem) in layers - found.keys():
                shapes = layout.mlp_shapes(config, config.moe_intermediate_size)
                stacks = [_stack(by_name, stem, numbers, *shape) for shape in shapes]
                found[canonical(stem)] = UniformExperts(chain.from_iterable(zip(*stacks, strict=True)))
    except LookupError:
        return {}, tensors
    if any(canonical(name.partition(".experts.")[0] + ".experts") in found for name in by_name):
        return {}, tensors
    return found, list(by_name.values())
