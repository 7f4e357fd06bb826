"""The output's tensors: for each, its name, and where its bytes come from."""

from collections.abc import Iterator
from enum import Enum, auto
from math import prod
from typing import NamedTuple

from ...checkpoint.adapter import Update
from ...checkpoint.names import canonical, standard
from ...formats import (
    FLOATS,
    FP8_CHANNEL,
    ITEM_BYTES,
    NVFP4,
    PLAIN,
    Linear,
    QuantizedEmbedding,
    Quantizer,
    TensorInfo,
    fp8_block,
)
from ...formats.fp8 import blocks
from ...formats.integers import RAW_ZEROS
from ...formats.plain import as_linear
from .selection import DTYPE_NAMES, Selection

_DTYPE_CODES = {name: code for code, name in DTYPE_NAMES.items()}
# Released models keep these in float32, and every engine computes with them in it.
_PRECISE = (".A_log", ".dt_bias", ".linear_attn.norm.weight")


class Action(Enum):
    COPY = auto()
    CAST = auto()
    INVERT = auto()
    DECODE = auto()


class Entry(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    action: Action
    source: TensorInfo | Linear
    update: Update | None = None

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEM_BYTES[self.dtype]


def _entry(name: str, tensor: TensorInfo, dtype: str = "", shape: tuple[int, ...] | None = None) -> Entry:
    action = Action.COPY if dtype in ("", tensor.dtype) else Action.CAST
    return Entry(name, dtype or tensor.dtype, tensor.shape if shape is None else shape, action, tensor)


def _unquantized(selection: Selection, name: str, tensor: TensorInfo) -> Entry:
    if isinstance(tensor, QuantizedEmbedding):
        return Entry(name, _DTYPE_CODES[selection.dtype], tensor.shape, Action.DECODE, tensor.linear)
    stays_precise = tensor.dtype == "F32" and name.endswith(_PRECISE)
    casts = selection.casts and tensor.dtype in FLOATS and not stays_precise
    return _entry(name, tensor, _DTYPE_CODES[selection.dtype] if casts else "")


def _for_native_host(selection: Selection, name: str, linear: Linear) -> Iterator[Entry]:
    """Yields the same FP8 or NVFP4 bytes, with ModelOpt's layout of scales or, for blocks, Qwen's."""
    assert linear.weight_scale is not None
    yield _entry(f"{name}.weight", linear.weight)
    if selection.labels[linear.name] == fp8_block.LABEL:
        role = "weight_scale_inv" if selection.quantizer is Quantizer.QWEN_FP8 else "weight_scale"
        shape = (blocks(linear.rows), blocks(linear.columns))
        yield _entry(f"{name}.{role}", linear.weight_scale, "F32", shape)
        return
    if linear.format is NVFP4:
        yield _entry(f"{name}.weight_scale", linear.weight_scale)
    else:
        rows = (linear.rows,) if linear.format is FP8_CHANNEL else ()
        yield _entry(f"{name}.weight_scale", linear.weight_scale, "F32", rows)
    for role, scalar in (("weight_scale_2", linear.weight_scale_2), ("input_scale", linear.input_scale)):
        if scalar:
            entry = _entry(f"{name}.{role}", scalar, "F32", ())
            yield entry._replace(action=Action.INVERT) if linear.divides else entry


def _of_linear(selection: Selection, linear: Linear) -> Iterator[Entry]:
    name = standard(linear.name, nested=selection.nested)
    folds_smoothing = linear.format is PLAIN and linear.pre_quant_scale and selection.casts
    if linear.name in selection.decoded or folds_smoothing:
        shape = (linear.rows, linear.columns)
        yield Entry(f"{name}.weight", _DTYPE_CODES[selection.dtype], shape, Action.DECODE, linear)
    elif linear.format is PLAIN:
        yield _unquantized(selection, f"{name}.weight", linear.weight)
        if linear.pre_quant_scale:
            yield _entry(f"{name}.pre_quant_scale", linear.pre_quant_scale)
    elif selection.loader.is_strict:
        yield from _for_native_host(selection, name, linear)
    else:
        for tensor in linear.tensors:
            role = tensor.name.rpartition(".")[2]
            yield _entry(f"{name}.{'qzeros' if role == RAW_ZEROS else role}", tensor)


def _plain_name(selection: Selection, name: str) -> str:
    if selection.quantizer is Quantizer.MODELOPT:  # compressed-tensors keeps these on the attention module
        name = name.replace("self_attn.k_scale", "self_attn.k_proj.k_scale")
        name = name.replace("self_attn.v_scale", "self_attn.v_proj.v_scale")
    return standard(name, nested=selection.nested)


def _updated(entry: Entry, updates: dict[str, Update]) -> Entry:
    module = canonical(entry.name).removesuffix(".weight")
    if module not in updates:
        return entry
    linear = entry.source if isinstance(entry.source, Linear) else as_linear(module, entry.source)
    return entry._replace(action=Action.DECODE, source=linear, update=updates[module])


def list_entries(selection: Selection, updates: dict[str, Update]) -> list[Entry]:
    """Returns the output's tensors by name, so that their order does not depend on the source's shards."""
    entries = [_unquantized(selection, _plain_name(selection, n), t) for n, t in selection.plain.items()]
    entries += [entry for linear in selection.linears for entry in _of_linear(selection, linear)]
    if updates:
        entries = [_updated(entry, updates) for entry in entries]
    return sorted({entry.name: entry for entry in entries}.values(), key=lambda entry: entry.name)
