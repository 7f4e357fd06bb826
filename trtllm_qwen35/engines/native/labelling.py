"""Which quantized modules a host with its own Qwen3.5 loads, and under which labels."""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ...checkpoint import Checkpoint
from ...checkpoint.layout import LM_HEAD
from ...checkpoint.metadata import MIXED
from ...formats import FP8_TENSOR, NVFP4, PLAIN, fp8_block, fp8_channel, fp8_tensor, nvfp4
from ...hosts.options.values import Options
from ...hosts.releases import Release, Since
from ...planning.modules import ModuleSpec, ParallelStyle, group_modules
from . import releases as since


class _Loads(NamedTuple):
    """The first release that loads a label."""

    alone: Since | None = None
    """The first release that loads it as the checkpoint's only algorithm."""
    mixed: Since | None = None


_LINEARS = {
    fp8_tensor.LABEL: _Loads(since.FIRST, since.MIXED),
    fp8_channel.LABEL: _Loads(since.FIRST, since.MIXED_CHANNEL),
    fp8_block.LABEL: _Loads(since.FIRST),
    nvfp4.LABEL: _Loads(since.NVFP4, since.MIXED),
    nvfp4.WEIGHT_ONLY_LABEL: _Loads(since.MIXED, since.MIXED),
}
_EXPERTS = _LINEARS | {fp8_channel.LABEL: _Loads()}
# At first the host renamed only weight-only entries to the dense MLP's run-time name, `mlp.mlp`.
_DENSE_MLP = _LINEARS | {
    fp8_tensor.LABEL: _Loads(since.FIRST, since.MIXED_DENSE_MLP),
    nvfp4.LABEL: _Loads(since.NVFP4, since.MIXED_DENSE_MLP),
}
# The mapper packs these by rows, and raises on a scalar scale that it has no rule for.
_IN_PROJ_BA = {
    fp8_tensor.LABEL: _Loads(mixed=since.MIXED),
    fp8_channel.LABEL: _Loads(since.CHANNEL_IN_PROJ, since.MIXED_CHANNEL),
}
_IN_PROJ_QKVZ = _IN_PROJ_BA | {
    fp8_tensor.LABEL: _Loads(since.FP8_IN_PROJ, since.MIXED),
    fp8_block.LABEL: _Loads(since.FIRST),
}
_HEAD = {
    nvfp4.LABEL: _Loads(mixed=since.MIXED),
    nvfp4.WEIGHT_ONLY_LABEL: _Loads(mixed=since.MIXED),
}
_BY_KIND = {
    ParallelStyle.REPLICATED: {},
    ParallelStyle.IN_PROJ_QKVZ: _IN_PROJ_QKVZ,
    ParallelStyle.IN_PROJ_BA: _IN_PROJ_BA,
    ParallelStyle.EXPERTS: _EXPERTS,
}


@dataclass(frozen=True)
class Labelling:
    """The labelling under which a release keeps the most of a checkpoint quantized."""

    mixed: bool
    obstacles: dict[str, str]
    """Each module that the host can't load as stored, with the reason."""
    as_declared: dict[str, str]
    """The obstacles under the labelling that the checkpoint declares."""


def _table(checkpoint: Checkpoint, module: ModuleSpec) -> dict[str, _Loads]:
    if module.name == LM_HEAD:
        return _HEAD
    if ".mlp." in module.name and not checkpoint.config.num_experts:
        return _DENSE_MLP
    return _BY_KIND.get(module.style, _LINEARS)


def _scales_differ(module: ModuleSpec) -> bool:
    """The host asserts that fused NVFP4 parts agree. Only the first expert is compared."""
    parts = module.parts[:2] if module.is_experts else module.parts
    roles = ([part.weight_scale_2 for part in parts], [part.input_scale for part in parts])
    return any(len({scale and scale.leading_bytes() for scale in role}) > 1 for role in roles)


def _lacks_input_scales(module: ModuleSpec) -> bool:
    """Whether an input scale is missing: all fused parts or none must have one, and FP8 experts always."""
    scaled = {part.input_scale is not None for part in module.unlike_parts}
    return len(scaled) > 1 or (scaled == {False} and module.is_experts and module.stored is FP8_TENSOR)


def _obstacle(checkpoint: Checkpoint, module: ModuleSpec, label: str, release: Release, mixed: bool) -> str:
    first = module.parts[0]
    if len({part.format for part in module.unlike_parts}) > 1:
        return "the host fuses these, and their parts are stored in different formats"
    if module.stored in (NVFP4, FP8_TENSOR) and _lacks_input_scales(module):
        return "the host needs an activation scale (input_scale) for each of these, and some have none"
    releases = _table(checkpoint, module).get(label, _Loads())
    earliest = releases.mixed if mixed else releases.alone
    if earliest is None or earliest.lacks(release):
        where = " in a mixed-precision checkpoint" if mixed else ""
        when = f" before {earliest}" if earliest else ""
        return f"the host does not load these as {label}{where}{when}"
    if first.format is NVFP4:
        if first.group_size != nvfp4.GROUP:
            return f"the host's NVFP4 needs groups of {nvfp4.GROUP}"
        if not checkpoint.headers_only and _scales_differ(module):
            return "the host fuses these, and needs their NVFP4 scales to be equal"
    return ""


@functools.lru_cache(maxsize=1)
def best_labelling(checkpoint: Checkpoint, release: Release) -> Labelling:
    modules = group_modules(checkpoint, Options())
    quantized = [module for module in modules if module.stored is not PLAIN]
    labels = {module.name: checkpoint.label_of(module.parts[0]) for module in quantized}
    sizes = {module.name: module.num_weights for module in quantized}

    def obstacles(mixed: bool) -> dict[str, str]:
        found = {u.name: _obstacle(checkpoint, u, labels[u.name], release, mixed) for u in quantized}
        kept: Counter[str] = Counter()
        for name in labels:
            kept[labels[name]] += 0 if found[name] else sizes[name]
        for name in () if mixed else labels:
            if not found[name] and labels[name] != (main := kept.most_common(1)[0][0]):
                found[name] = f"the host loads only one format from this checkpoint, and most is {main}"
        return {name: reason for name, reason in found.items() if reason}

    declared = checkpoint.metadata.algorithm == MIXED
    choices = (declared, not declared) if since.MIXED.holds(release) else (False,)
    results = {mixed: obstacles(mixed) for mixed in choices}
    best = min(results, key=lambda mixed: sum(sizes[name] for name in results[mixed]))
    return Labelling(best, results[best], results[choices[0]])
