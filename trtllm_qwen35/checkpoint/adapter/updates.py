"""Turns the factors of one trained module into updates of the weights that it stands for."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ...findings import Qwen35Error, refusal
from ...formats import TensorInfo
from ..config import TextConfig
from .settings import WITH_TRAINER, Settings

_EXPERT_STACK = re.compile(r"(.*\.experts)\.((?:gate_up|gate|up|down)_proj)")
_PART_OF_QKV = re.compile(r"(.*\.in_proj_)([qkv])")


class Term(NamedTuple):
    """`scaling * b @ a` is added to the weight, or its transpose is. Both factors are matrices."""

    a: TensorInfo
    b: TensorInfo
    scaling: float
    transposed: bool = False
    first_column: int = 0
    column_step: int = 1
    """Where all experts share `b`, these two choose this expert's columns of it."""
    row_shift: int = 0
    """Row `i` of the product belongs to row `i + row_shift` of the weight, if there is such a row."""

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.b.shape[0], self.a.shape[1]
        return (columns, rows) if self.transposed else (rows, columns)


class Update(NamedTuple):
    """What is added to a weight of this shape. It has several terms if the weight was trained in parts."""

    shape: tuple[int, int]
    terms: tuple[Term, ...]
    magnitude: TensorInfo | None = None
    """This is DoRA's length for each row."""


class Factors(NamedTuple):
    """A trained module's tensors. Stacks of experts have a third axis in front."""

    a: TensorInfo
    b: TensorInfo
    transposed: bool
    magnitude: TensorInfo | None


Updates = Iterator[tuple[str, Update]]


def misfit(what: str, settings: Settings, place: object) -> Qwen35Error:
    """Returns the refusal for a base that is another model. Use it only for what shows that."""
    named = settings.base_model_name_or_path
    fix = "pass the model that it was trained on as --base" + (f"; it names {named:.200}" if named else "")
    return refusal("adapter-invalid", f"the adapter does not fit the base model: {what}", fix, place)


def _unmatched(factors: Factors) -> Qwen35Error:
    tensors = " and ".join(map(str, filter(None, (factors.a, factors.b, factors.magnitude))))
    message = f"{tensors} don't belong together"
    return refusal("adapter-invalid", message, "save the adapter again", factors.a.file)


def _of_weights(module: str, term: Term) -> Updates:
    """Yields a term's updates. We keep gate and up apart, even where they were trained as one."""
    rows, columns = term.shape
    if not module.endswith(".gate_up_proj"):
        yield module, Update(term.shape, (term,))
        return
    stem, width = module.removesuffix(".gate_up_proj"), rows // 2
    yield f"{stem}.gate_proj", Update((width, columns), (term,))
    yield f"{stem}.up_proj", Update((rows - width, columns), (term._replace(row_shift=-width),))


def _of_flat_experts(stem: str, factors: Factors, settings: Settings, config: TextConfig) -> Updates:
    """PEFT names these after the experts' module alone, so the shapes tell which parameter is meant."""
    a, b = factors.a, factors.b
    count, width, hidden = config.num_experts, config.moe_intermediate_size, config.hidden_size
    parameters = {(2 * width, hidden): "gate_up_proj", (hidden, width): "down_proj"}
    likelier = settings.transposes_experts
    readings = [Term(a, b, 1.0, transposed) for transposed in (likelier, not likelier)]
    found = next((reading for reading in readings if reading.shape in parameters), None)
    if found is None or not count or a.shape[0] % count:
        raise misfit(f"{a} and {b} are for other experts", settings, a.file)
    parameter, rank = parameters[found.shape], a.shape[0] // count
    scaling, grouped = settings.scaling(f"{stem}.{parameter}", rank), settings.groups_experts(parameter)
    for expert in range(count):
        columns = (expert * rank, 1) if grouped else (expert, count)
        term = Term(a.rows(expert * rank, rank), b, scaling, found.transposed, *columns)
        yield from _of_weights(f"{stem}.{expert}.{parameter}", term)


def _of_stacked_experts(
    stem: str, parameter: str, factors: Factors, settings: Settings, config: TextConfig
) -> Updates:
    """`a` is `[experts, rank, in]` and `b` `[experts, out, rank]`. A stack of one is shared by all."""
    a, b = factors.a, factors.b
    fewer, count = sorted((a.shape[0], b.shape[0]))
    if count == 1 or fewer not in (1, count):
        raise _unmatched(factors)
    if count != config.num_experts:
        raise misfit(f"{a} is for {count} experts, and the base has {config.num_experts}", settings, a.file)
    scaling = settings.scaling(f"{stem}.{parameter}", a.shape[1])
    for expert in range(count):
        own_a, own_b = (t.rows(expert % t.shape[0] * t.shape[1], t.shape[1]) for t in (a, b))
        yield from _of_weights(f"{stem}.{expert}.{parameter}", Term(own_a, own_b, scaling))


def _of_part_of_qkv(stem: str, part: str, term: Term, settings: Settings, config: TextConfig) -> Updates:
    """Tinker trains the queries, keys and values of linear attention apart."""
    rows, columns = term.shape
    if rows != (config.value_dim if part == "v" else config.key_dim):
        raise misfit(f"{term.b} is for linear attention of another size", settings, term.b.file)
    placed = term._replace(row_shift="qkv".index(part) * config.key_dim)
    yield f"{stem}qkv", Update((config.conv_dim, columns), (placed,))


def updates_of(module: str, factors: Factors, settings: Settings, config: TextConfig) -> Updates:
    """Yields each weight's module, with the prefix that `module` has, and its update."""
    a, b, transposed, magnitude = factors
    stack, part = _EXPERT_STACK.fullmatch(module), _PART_OF_QKV.fullmatch(module)
    is_one_linear = not (stack or part or module.endswith((".experts", ".gate_up_proj", "embed_tokens")))
    if {len(a.shape), len(b.shape)} != {3 if stack else 2} or (magnitude and not is_one_linear):
        message = f"we don't merge this kind of update to {module}: {magnitude or a}"
        raise refusal("adapter-invalid", message, WITH_TRAINER, a.file)
    if not a.nbytes or not b.nbytes or a.shape[-2] != b.shape[-1]:
        raise _unmatched(factors)
    if stack:
        return _of_stacked_experts(stack[1], stack[2], factors, settings, config)
    if module.endswith(".experts"):
        return _of_flat_experts(module, factors, settings, config)
    term = Term(a, b, settings.scaling(module, a.shape[0]), transposed)
    if magnitude and magnitude.shape != term.shape[:1]:
        raise _unmatched(factors)
    if part:
        return _of_part_of_qkv(part[1], part[2], term, settings, config)
    return ((name, update._replace(magnitude=magnitude)) for name, update in _of_weights(module, term))
