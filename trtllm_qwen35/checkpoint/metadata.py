"""What `hf_quant_config.json` and `quantization_config` declare.

The tensors decide each module's format. Metadata adds only what they can't show: the producer,
the KV cache's format, and whether activations were meant to be quantized.
"""

import fnmatch
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ..findings import Finding, first_few, refusal, warning
from ..formats import BY_LABEL, FP8_BLOCK, PLAIN, Linear, Quantizer, fp8
from .config import text_section
from .files import Json
from .names import canonical
from .patterns import Matcher
from .quantizers import Group, UnknownLabel, as_names, as_object, read_section

FILE = "hf_quant_config.json"
MIXED = "MIXED_PRECISION"


@dataclass(frozen=True)
class Metadata:
    source: str = ""
    """The file that was read; empty when the checkpoint declares no quantization."""
    modelopt_version: str = ""
    algorithm: str = ""
    kv_cache: str = ""
    layers: dict[str, str] = field(default_factory=dict)
    excluded: tuple[str, ...] = ()
    quantizer: Quantizer = Quantizer.MODELOPT
    groups: tuple[Group, ...] = ()
    """What another quantizer than ModelOpt declares."""
    unknown: str = ""
    """Whatever the metadata names that we don't read."""

    @cached_property
    def _matcher(self) -> Matcher:
        return Matcher()

    @cached_property
    def _exclusion(self) -> re.Pattern[str]:
        return re.compile("|".join(map(fnmatch.translate, self.excluded)) or "(?!)")

    @property
    def algorithms(self) -> set[str]:
        return {self.algorithm, *self.layers.values(), *(g.algorithm for g in self.groups)} - {"", MIXED}

    def groups_of(self, name: str) -> Iterator[Group]:
        """The groups that name a linear, by precedence."""
        matches = self._matcher.matches
        if not matches(self.excluded, name):
            yield from (group for group in self.groups if not group.targets or matches(group.targets, name))

    def declared(self, name: str) -> str:
        """The algorithm declared for a linear, by canonical name; empty for none."""
        if self.quantizer is not Quantizer.MODELOPT:
            return next((group.algorithm for group in self.groups_of(name)), "")
        if self.algorithm != MIXED:
            return "" if self._exclusion.match(name) else self.algorithm
        # ModelOpt 0.49 names a layer's routed experts once, and 0.43 each projection.
        return self.layers.get(name) or self.layers.get(name.partition(".experts.")[0] + ".experts", "")


def _label(value: Any) -> str:
    label = str(value or "").strip().upper()
    return "" if label in ("NONE", "NO_QUANT") else label


def _canonical_pattern(pattern: str) -> str:
    return pattern if pattern.startswith("*") else canonical(pattern)


def _kv_cache(section: Json) -> str:
    scheme = section.get("kv_cache_scheme")
    if isinstance(scheme, dict):
        is_float = scheme.get("type") == "float"
        scheme = {8: "FP8", 4: "NVFP4"}.get(scheme.get("num_bits", 0)) if is_float else "INT"
    return _label(section.get("kv_cache_quant_algo") or scheme)


def inline_section(raw_config: Json) -> Json:
    key = "quantization_config"
    return as_object(raw_config.get(key) or text_section(raw_config).get(key))


def _other_quantizer(section: Json) -> Metadata:
    try:
        quantizer, (groups, excluded) = read_section(section)
    except UnknownLabel as label:
        return Metadata(source="config.json", unknown=f"{label!s:.200}")
    algorithms = {group.algorithm for group in groups}
    return Metadata(
        source="config.json",
        algorithm=MIXED if len(algorithms) > 1 else next(iter(algorithms), ""),
        kv_cache=_kv_cache(section),
        excluded=excluded,
        quantizer=quantizer,
        groups=groups,
    )


def parse_metadata(raw_config: Json, separate: Json) -> Metadata:
    """`separate` is the content of `hf_quant_config.json`, which wins where both files speak."""
    inline = inline_section(raw_config)
    if not inline and not separate:
        return Metadata()
    source = FILE if separate else "config.json"
    method = str(inline.get("quant_method", "modelopt")).lower()
    if not separate and not method.startswith("modelopt"):
        return _other_quantizer(inline)
    section = inline | (as_object(separate.get("quantization")) or separate)
    excluded = section.get("exclude_modules") or section.get("ignore")
    layers = as_object(section.get("quantized_layers"))
    metadata = Metadata(
        source=source,
        modelopt_version=str(
            as_object(separate.get("producer") or inline.get("producer")).get("version", "")
        ),
        algorithm=_label(section.get("quant_algo")),
        kv_cache=_kv_cache(section),
        layers={
            canonical(name): _label(as_object(entry).get("quant_algo")) for name, entry in layers.items()
        },
        excluded=tuple(map(_canonical_pattern, as_names(excluded))),
    )
    if unknown := sorted(metadata.algorithms - BY_LABEL.keys()):
        return replace(metadata, unknown=f"the quant_algo {first_few(unknown)}")
    return metadata


def _require_zero_points(metadata: Metadata, linear: Linear) -> None:
    """Refuses an asymmetric export that lacks its zero points, since it would pass for a symmetric one."""
    if linear.format.number_type == "int" and not linear.zero_point:
        groups = metadata.groups_of(linear.name)
        schemes = [group.scheme for group in groups if BY_LABEL[group.algorithm] is linear.format]
        if schemes and all(as_object(scheme.get("weights")).get("symmetric") is False for scheme in schemes):
            message = f"the export is asymmetric, and the checkpoint lacks {linear.name}.weight_zero_point"
            raise refusal("tensor-missing", message, "export the model again", metadata.source)


def compare_with_tensors(metadata: Metadata, linears: Iterable[Linear]) -> list[Finding]:
    wrong = []
    for linear in linears:
        _require_zero_points(metadata, linear)
        declared = BY_LABEL.get(metadata.declared(linear.name), PLAIN)
        # The scale of a weight that fits in one block is saved as a scalar.
        if declared is FP8_BLOCK and max(linear.rows, linear.columns) <= fp8.BLOCK:
            continue
        # Groups may overlap, and each loader settles that in its own way.
        if any(BY_LABEL[group.algorithm] is linear.format for group in metadata.groups_of(linear.name)):
            continue
        # ModelOpt never quantizes routers, and before 0.45 didn't list them as excluded.
        if declared is not linear.format and not linear.name.endswith("gate"):
            wrong.append(f"{linear.name} is {linear.format.name}, not {declared.name}")
    place, fix = metadata.source or f"no {FILE}", "`trtllm-qwen35 convert` writes metadata that agrees"
    if metadata.unknown:
        message = f"the metadata names {metadata.unknown}, but the tensors are in a format that we read"
        return [warning("metadata-mismatch", message, "test the result with `smoke --against BASE`", place)]
    if not wrong:
        return []
    message = f"the tensors disagree with the quantization metadata, and are used: {first_few(wrong, 2)}"
    return [warning("metadata-mismatch", message, fix, place)]
