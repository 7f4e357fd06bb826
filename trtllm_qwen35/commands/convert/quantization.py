"""Quantization metadata that agrees with the output's tensors, in its quantizer's own terms."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

from ...checkpoint.files import Json
from ...checkpoint.layout import LM_HEAD
from ...checkpoint.metadata import MIXED, inline_section
from ...checkpoint.names import standard
from ...checkpoint.quantizers import as_object
from ...formats import BY_LABEL, INT4, INT8, Linear, Quantizer, fp8, fp8_block, nvfp4
from ...formats.integers import is_reordered, is_symmetric, zero_point_offset
from .selection import Selection

T = TypeVar("T")
_EXPERTS = ".experts"
_FUSED = {"in_proj_z": "in_proj_qkvz", "in_proj_a": "in_proj_ba"}
_KV_SCHEMES = {"FP8": 8, "NVFP4": 4}


def _by_module(selection: Selection, describe: Callable[[Linear], T]) -> dict[str, T | None]:
    """Returns `describe`'s value for each module, or None for an unquantized one.

    A layer's routed experts are named once, if they are all alike.
    """
    found: dict[str, dict[str, T | None]] = defaultdict(dict)
    for linear in selection.linears:
        stem, experts, _ = linear.name.partition(_EXPERTS)
        value = describe(linear) if linear.name in selection.labels else None
        found[stem + experts][linear.name] = value
    modules: dict[str, T | None] = {LM_HEAD: None, "model.embed_tokens": None}
    for name in selection.plain:
        if (module := name.rpartition(".")[0]).endswith(("conv1d", _EXPERTS)):
            modules[module] = None
    for stem, parts in found.items():
        first = next(iter(parts.values()))
        modules |= {stem: first} if all(value == first for value in parts.values()) else parts
    return {standard(name, nested=selection.nested): modules[name] for name in sorted(modules)}


def _unquantized(modules: dict[str, T | None]) -> list[str]:
    return [name for name, value in modules.items() if value is None]


def _group_size(selection: Selection, linear: Linear) -> int | None:
    if linear.format is INT8 and linear.group_size == linear.columns:
        return None
    if linear.format.grouped:
        return linear.group_size
    return fp8.BLOCK if selection.labels[linear.name] == fp8_block.LABEL else None


def _scheme(label: str, group: int | None) -> Json:
    return BY_LABEL[label].scheme(label, group)


def _numbered(groups: Iterable[Json]) -> Json:
    return {f"group_{index}": group for index, group in enumerate(groups)}


def _algorithm(label: str, group: int | None) -> Json:
    awq = label == nvfp4.AWQ_LABEL or BY_LABEL[label] is INT4
    more = {"has_zero_point": False, "pre_quant_scale": True} if awq else {}
    return {"quant_algo": label} | ({"group_size": group} if group else {}) | more


def _modelopt(selection: Selection) -> tuple[Json, Json]:
    modules = _by_module(selection, lambda p: (selection.labels[p.name], _group_size(selection, p)))
    quantized = {name: kind for name, kind in modules.items() if kind}
    kinds = list(dict.fromkeys(quantized.values()))
    excluded = [f"{name}*" if name.endswith(_EXPERTS) else name for name in _unquantized(modules)]
    if not any(name.startswith("model.visual.") for name in quantized):
        excluded = [*dict.fromkeys("model.visual*" if n.startswith("model.visual.") else n for n in excluded)]
    if kinds and (selection.mixed or len(kinds) > 1):
        layers = {name: _algorithm(*kind) for name, kind in quantized.items()}
        shared: Json = {"quant_algo": MIXED, "quantized_layers": layers}
        groups = [
            _scheme(*kind) | {"targets": [n for n in quantized if quantized[n] == kind]} for kind in kinds
        ]
    else:
        shared = _algorithm(*kinds[0]) if kinds else {"quant_algo": None}
        groups = [_scheme(*kind) | {"targets": ["Linear"]} for kind in kinds]
    # The version stays the exporter's, because it says whether an AWQ export is damaged.
    version = selection.checkpoint.metadata.modelopt_version
    producer = {"name": "modelopt"} | ({"version": version} if version else {})
    inline = {"quant_method": "modelopt", "producer": producer, "config_groups": _numbered(groups)}
    inline |= shared | {"ignore": excluded}
    if bits := _KV_SCHEMES.get(selection.kv_cache):
        inline |= {"kv_cache_scheme": {"dynamic": False, "num_bits": bits, "type": "float"}}
    section = shared | {"kv_cache_quant_algo": selection.kv_cache or None, "exclude_modules": excluded}
    return inline, {"producer": producer, "quantization": section}


def _compressed_scheme(selection: Selection, linear: Linear) -> Json:
    """Returns the source's config group for this linear, which says more than tensors can.

    If the source has none, this returns the smallest group that will do.
    """
    metadata, label = selection.checkpoint.metadata, selection.labels[linear.name]
    group = _group_size(selection, linear) if linear.format.grouped else None
    for declared in (*metadata.groups_of(linear.name), *metadata.groups):
        size = as_object(declared.scheme.get("weights")).get("group_size")
        if declared.scheme and declared.algorithm == label and (size == group or size in (None, -1)):
            return {key: value for key, value in declared.scheme.items() if key != "targets"}
    return linear.format.compressed_scheme(linear, _scheme(label, group))


def _compressed(selection: Selection, saved: Json) -> Json:
    def pattern(name: str) -> str:
        return rf"re:{re.escape(name)}\..*" if name.endswith(_EXPERTS) else name

    # A layer's experts that are stored alike share one computed scheme, since there can be 100,000 linears.
    schemes: dict[tuple[str, str, int | None], str] = {}

    def describe(linear: Linear) -> str:
        layer = linear.name.partition(_EXPERTS)[0]
        key = layer, selection.labels[linear.name], _group_size(selection, linear)
        if key not in schemes:
            schemes[key] = json.dumps(_compressed_scheme(selection, linear), sort_keys=True)
        return schemes[key]

    modules = _by_module(selection, describe)
    targets = defaultdict(list)
    for name, scheme in modules.items():
        if scheme:
            targets[scheme].append(pattern(name))
    groups = [
        json.loads(s) | {"targets": names if len(targets) > 1 else ["Linear"]} for s, names in targets.items()
    ]
    formats = {group.get("format") or saved.get("format") for group in groups}
    return saved | {
        "config_groups": _numbered(groups),
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "ignore": [pattern(name) for name in _unquantized(modules)],
        "quantization_status": "compressed",
    }


def _one_format(selection: Selection, saved: Json) -> Json:
    """Returns the metadata of Qwen's FP8, AWQ or GPTQ, which list only the modules that they leave alone."""
    skipped = _unquantized(_by_module(selection, lambda _: True))
    first = next(linear for linear in selection.linears if linear.name in selection.labels)
    section = {key: value for key, value in saved.items() if key != "ignored_layers"}
    if selection.quantizer is Quantizer.QWEN_FP8:
        section.setdefault("activation_scheme", "dynamic")
        if fp8_block.LABEL in selection.labels.values():
            section["weight_block_size"] = [fp8.BLOCK, fp8.BLOCK]
        if selection.loader.is_strict:  # A strict loader translates these names only for a multimodal config.
            pairs = (name.rpartition(".")[::2] for name in skipped)
            skipped += [f"{parent}.{_FUSED[leaf]}" for parent, leaf in list(pairs) if leaf in _FUSED]
    else:
        section = {"group_size": first.group_size} | section | {"bits": first.format.bits}
    if selection.quantizer is Quantizer.AWQ:
        section = {"version": "gemm", "zero_point": True} | section
    if selection.quantizer is Quantizer.GPTQ:
        kept = [linear for linear in selection.linears if linear.name in selection.labels]
        section.pop("format", None)
        section["checkpoint_format"] = "gptq" if zero_point_offset(first) else "gptq_v2"
        section.setdefault("sym", all(map(is_symmetric, kept)))
        section.setdefault("desc_act", any(map(is_reordered, kept)))
        sizes = _by_module(selection, lambda p: {"bits": p.format.bits, "group_size": p.group_size})
        usual = {"bits": first.format.bits, "group_size": first.group_size}
        rules = {
            rf"+:{re.escape(name)}(\.|$)": own for name, own in sizes.items() if own not in (None, usual)
        }
        section |= usual
        section["dynamic"] = {rf"-:{re.escape(name)}(\.|$)": {} for name in skipped} | rules
    if LM_HEAD in selection.labels or LM_HEAD in section:
        section[LM_HEAD] = LM_HEAD in selection.labels
    return section | {"modules_to_not_convert": skipped}


def quantization_metadata(selection: Selection, raw_config: Json) -> tuple[Json, Json]:
    """`quantization_config`, and the content of `hf_quant_config.json`. Each may be empty."""
    if not selection.labels and not selection.kv_cache:
        return {}, {}
    if selection.quantizer is Quantizer.MODELOPT:
        return _modelopt(selection)
    inline, metadata = inline_section(raw_config), selection.checkpoint.metadata
    same = metadata.quantizer is selection.quantizer and "round" not in str(inline.get("quant_method"))
    saved = (inline if same else {}) | {"quant_method": selection.quantizer.value}
    return (_compressed if selection.quantizer is Quantizer.COMPRESSED else _one_format)(selection, saved), {}
