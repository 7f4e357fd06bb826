"""The `quantization_config` of quantizers other than ModelOpt, in ModelOpt's labels."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from ..findings import refusal
from ..formats import FORMATS, Quantizer, fp8, fp8_block, fp8_tensor, int4, int8, nvfp4
from .files import Json
from .other_tools import FIX

AUTO_ROUND = "auto-round"
_INTEGER_LABELS = {4: int4.LABEL, 8: int8.WEIGHT_ONLY_LABEL}


class UnknownLabel(Exception):
    """The metadata names something that we don't read. The tensors may still be readable."""


class Group(NamedTuple):
    algorithm: str
    targets: tuple[str, ...]
    """The modules that the group is for. An empty tuple stands for every linear."""
    scheme: Json
    """The group as it was written."""


Declared = tuple[tuple[Group, ...], tuple[str, ...]]
"""The groups in order of precedence, and the modules that are left out of all."""


def as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def as_names(value: Any) -> tuple[str, ...]:
    return tuple(map(str, value)) if isinstance(value, list) else ()


def _require(section: Json, key: str, *allowed: object) -> None:
    """The first allowed value is the default."""
    value = section.get(key)
    if value is not None and (value.lower() if isinstance(value, str) else value) not in allowed:
        raise UnknownLabel(f"{section['quant_method']} with {key} {value!r}")


def _everything_but(algorithm: str, section: Json, *more: str) -> Declared:
    listed = as_names(section.get("modules_to_not_convert")) + as_names(section.get("ignored_layers"))
    head = () if section.get("lm_head") is True else ("lm_head",)
    return (Group(algorithm, (), {}),), (*listed, *head, *more)


def _qwen_fp8(section: Json) -> Declared:
    _require(section, "weight_block_size", [fp8.BLOCK, fp8.BLOCK])
    _require(section, "fmt", "e4m3")
    return _everything_but(fp8_block.LABEL if section.get("weight_block_size") else fp8_tensor.LABEL, section)


def _awq(section: Json) -> Declared:
    _require(section, "bits", 4)
    for key in ("version", "format"):
        _require(section, key, "gemm")
    return _everything_but(int4.LABEL, section)


def _integer_label(settings: Json, default: object = 4) -> str:
    bits = settings.get("bits", default)
    return _INTEGER_LABELS.get(bits, "") if type(bits) is int else ""


def _gptq(section: Json) -> Declared:
    _require(section, "bits", 4, 8)
    for key in ("checkpoint_format", "format"):
        _require(section, key, "gptq", "gptq_v2")
    rules, bits = as_object(section.get("dynamic")), section.get("bits") or 4
    skipped = (f"re:{key[2:]}" for key in rules if key.startswith("-:"))
    groups, excluded = _everything_but(_INTEGER_LABELS[bits], section, *skipped)
    others = (
        Group(label, (f"re:{key.removeprefix('+:')}",), {})
        for key, rule in rules.items()
        if not key.startswith("-:") and (label := _integer_label(as_object(rule), bits))
    )
    return (*others, *groups), excluded


def _auto_round(section: Json) -> Declared:
    """`extra_config` has the modules that differ from the rest, by name or by pattern."""
    _require(section, "data_type", "int", "int_sym", "int_asym", "nv_fp", "nv_fp4")
    _require(section, "bits", 4, 8)
    usual = _integer_label(section)
    if str(section.get("data_type")).startswith("nv_fp"):
        usual = nvfp4.LABEL if section.get("act_bits") == 4 else nvfp4.WEIGHT_ONLY_LABEL
    by_label: dict[str, list[str]] = defaultdict(list)
    for name, settings in as_object(section.get("extra_config")).items():
        bits = as_object(settings).get("bits", section.get("bits"))
        label = usual if bits == section.get("bits") else _integer_label({"bits": bits})
        by_label[label].append(f"re:{name}" if "*" in name or "\\" in name else name)
    head = () if any("lm_head" in names for label, names in by_label.items() if label) else ("lm_head",)
    excluded = by_label.pop("", [])
    others = (Group(label, tuple(names), {}) for label, names in by_label.items())
    return (*others, Group(usual, (), {})), (*excluded, *head)


def stores_raw_zeros(section: Json) -> bool:
    """Whether the label says that `qzeros` are the zero points themselves, and not each less one."""
    if _method(section) == AUTO_ROUND:
        packing = str(section.get("packing_format") or section.get("backend") or "auto_round:auto_gptq")
        return "gptq" not in packing or "gptqmodel" in packing
    return "gptq_v2" in (section.get("checkpoint_format"), section.get("format"))


def _compressed_algorithm(scheme: Json) -> str:
    weights = as_object(scheme.get("weights"))
    number_type, bits = weights.get("type", "int"), weights.get("num_bits")
    for stored in FORMATS:
        has_that_type = (stored.number_type, stored.bits) == (number_type, bits)
        if has_that_type and (label := stored.label_of_scheme(scheme)):
            return label
    what = f"compressed-tensors' {number_type}{bits} by {weights.get('strategy')}"
    if group := weights.get("group_size"):
        what += f" of {group}"
    raise UnknownLabel(what)


def _compressed(section: Json) -> Declared:
    for scheme in as_object(as_object(section.get("transform_config")).get("config_groups")).values():
        steps = as_object(scheme).get("apply")
        for step in steps if isinstance(steps, list) else ():
            if not str(as_object(step).get("location")).startswith("weight"):
                # The tensors would read well, and mean something else.
                message = "compressed-tensors' rotation of activations at run time is not supported"
                raise refusal("format-unsupported", message, FIX, "config.json")
    groups = []
    for scheme in map(as_object, as_object(section.get("config_groups")).values()):
        if scheme.get("weights"):
            targets = as_names(scheme.get("targets"))
            algorithm = _compressed_algorithm(scheme)
            groups.append(Group(algorithm, () if "Linear" in targets else targets, scheme))
    return tuple(sorted(groups, key=lambda group: not group.targets)), as_names(section.get("ignore"))


def _method(section: Json) -> str:
    return str(section.get("quant_method")).lower().replace("_", "-").removeprefix("intel/")


def read_section(section: Json) -> tuple[Quantizer, Declared]:
    """Raises `UnknownLabel`. AutoRound writes its tensors in another quantizer's layout."""
    method = _method(section)
    if method == AUTO_ROUND:
        packing = str(section.get("packing_format"))
        layout = Quantizer.AWQ if "awq" in packing else Quantizer.GPTQ
        return Quantizer.COMPRESSED if "llm_compressor" in packing else layout, _auto_round(section)
    for quantizer, read in _READERS.items():
        if quantizer.value == method:
            return quantizer, read(section)
    raise UnknownLabel(f"the quant_method {method}")


_READERS: dict[Quantizer, Callable[[Json], Declared]] = {
    Quantizer.QWEN_FP8: _qwen_fp8,
    Quantizer.COMPRESSED: _compressed,
    Quantizer.AWQ: _awq,
    Quantizer.GPTQ: _gptq,
}
