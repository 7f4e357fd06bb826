"""Whether a host that has its own Qwen3.5 takes this checkpoint as it is."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ....changes import CLASSIC_RELEASE, Change, use_release
from ....checkpoint import Checkpoint
from ....checkpoint.config import LINEAR_ATTENTION, has_mrope, saved_rope, text_section
from ....checkpoint.files import Json, read_optional_json
from ....checkpoint.layout import EMBEDDING, LM_HEAD
from ....checkpoint.metadata import FILE, MIXED
from ....checkpoint.names import pattern_of, patterns_of, standard
from ....checkpoint.tokenizer_files import CONFIG, portable_config
from ....findings import Finding, Qwen35Error, error, first_few, warning
from ....formats import BY_LABEL, QuantizedEmbedding, Quantizer, fp8_block, fp8_channel
from ....hosts.gpus import OLDEST_SM
from ....hosts.releases import Release
from ....planning.modules import ParallelStyle
from ....planning.plan import Plan
from .. import releases as since
from ..labelling import best_labelling
from .config import Doubt, config_causes


def _names(checkpoint: Checkpoint) -> Iterator[str]:
    named = [*checkpoint.tensors.plain.items()]
    named += [(linear.name, linear.weight) for linear in checkpoint.tensors.linears.values()]
    named += [(stem, experts[0].weight) for stem, experts in checkpoint.tensors.experts.items()]
    odd = [t.name for name, t in named if not t.name.startswith((name, standard(name, nested=True)))]
    for group in checkpoint.tensors.extras.values():
        name, tensor = next(iter(group.items()))
        if tensor.name not in (name, standard(name, nested=True)):
            odd.append(tensor.name)
    if odd:
        yield f"it does not find tensors named like {odd[0]}"
    if checkpoint.stacked_experts:
        yield "its quantized experts are stacked"
    if isinstance(checkpoint.tensors.plain[EMBEDDING], QuantizedEmbedding):
        yield "it does not load a quantized embedding"
    if checkpoint.metadata.unknown:
        yield f"it trusts the metadata, which names {checkpoint.metadata.unknown}"


def _tokenizer(plan: Plan) -> Iterator[str]:
    if not plan.target.host.transformers_5:
        saved = read_optional_json(plan.checkpoint.folder / CONFIG)
        if portable_config(saved) != saved:
            yield "its Transformers 4 can't load a tokenizer saved by Transformers 5"


def _dialect(plan: Plan, raw: Json, release: Release, labels: set[str]) -> Iterator[str | Doubt]:
    metadata = plan.checkpoint.metadata
    stored = {module.parts[0].quantizer for module in plan.modules} - {Quantizer.MODELOPT}
    if stored - {metadata.quantizer}:
        yield "the tensors are named for another quantizer than the metadata's"
    elif metadata.quantizer is Quantizer.COMPRESSED:
        simple = labels in ({fp8_channel.LABEL}, {fp8_block.LABEL})
        earliest = since.FP8_DIALECTS if simple else since.MIXED_COMPRESSED
        if earliest.lacks(release):
            yield f"it does not read this kind of compressed-tensors before {earliest}"
        elif not earliest.holds(release):
            yield Doubt(f"it may not read this kind of compressed-tensors ({earliest.doubt})")
    elif metadata.quantizer is Quantizer.QWEN_FP8:
        fused = any(
            module.style is ParallelStyle.IN_PROJ_QKVZ and module.parts[0].quantizer is Quantizer.QWEN_FP8
            for module in plan.modules
        )
        if labels != {fp8_block.LABEL}:
            yield "it reads quant_method fp8 only with 128x128 blocks"
        elif fused and text_section(raw) is raw and not since.FLAT_BLOCK_FP8.holds(release):
            fault = "block-FP8 in_proj_qkv into an FP8 module, unless the config is multimodal"
            if since.FLAT_BLOCK_FP8.lacks(release):
                yield f"it decodes {fault}"
            else:
                yield Doubt(f"it may decode {fault} ({since.FLAT_BLOCK_FP8.doubt})")
    elif metadata.quantizer is Quantizer.MODELOPT and metadata.source:
        if metadata.source != FILE and since.MIXED.lacks(release):
            yield f"it reads ModelOpt's metadata only from {FILE}"
        if fp8_block.LABEL in labels and since.FP8_DIALECTS.lacks(release):
            yield f"it does not read ModelOpt's block scales before {since.FP8_DIALECTS}"


def _labelling(plan: Plan, release: Release) -> Iterator[str]:
    """Yields faults of the labels. The host builds each module as they say, and casts whatever it finds."""
    checkpoint, metadata = plan.checkpoint, plan.checkpoint.metadata
    wrong = []
    for module in plan.modules:
        for part in module.distinct_parts:
            actual, declared = checkpoint.label_of(part), metadata.declared(part.name)
            is_exempt = module.style is ParallelStyle.REPLICATED or module.name == LM_HEAD
            same = actual == declared or (actual == fp8_block.LABEL and BY_LABEL.get(declared) is part.format)
            if not (same or (is_exempt and not actual)):
                name = pattern_of(part.name)
                wrong.append(f"{name} is {actual or 'unquantized'}, not {declared or 'unquantized'}")
    mixed = metadata.algorithm == MIXED
    if wrong:
        yield f"it trusts the metadata, and {first_few(list(dict.fromkeys(wrong)), 2)}"
    if mixed and since.MIXED.lacks(release):
        yield f"it does not read {MIXED} before {since.MIXED}"
    if mixed or not metadata.algorithm:
        return
    kinds = enumerate(checkpoint.config.layer_types)
    convolutions = [f"model.layers.{i}.linear_attn.conv1d" for i, kind in kinds if kind == LINEAR_ATTENTION]
    excludes_them = since.FP8_DIALECTS.holds(release) and metadata.excluded
    if not excludes_them and any(map(metadata.declared, convolutions)):
        yield "it would quantize conv1d, which the metadata does not exclude"
    if checkpoint.mtp and plan.loads_mtp and metadata.quantizer is Quantizer.MODELOPT:
        plain = "mtp.layers.0.self_attn.q_proj.weight_scale" not in checkpoint.mtp.tensors
        if plain and not any(pattern.startswith("mtp.layers") for pattern in metadata.excluded):
            yield "it would quantize the MTP head, as it understands only exclusions that start with `mtp.`"


def _weights(checkpoint: Checkpoint, release: Release) -> Iterator[str]:
    by_reason: dict[str, list[str]] = defaultdict(list)
    for name, reason in best_labelling(checkpoint, release).as_declared.items():
        by_reason[reason].append(name)
    return (f"{first_few(patterns_of(names), 3)}: {reason}" for reason, names in by_reason.items())


def _tower_is_partial(plan: Plan) -> bool:
    tower = plan.checkpoint.vision
    if tower is None or not plan.loads_vision or "vision_config" not in plan.checkpoint.raw_config:
        return False
    try:
        _ = tower.weights
    except Qwen35Error as refused:
        return any(finding.code == "tensor-missing" for finding in refused.findings)
    return False


def _convert_command(plan: Plan, *, text_only: bool) -> str:
    flags = ["--text-only"] if text_only else []
    folder, release, gpu = plan.checkpoint.folder, plan.target.host.release, plan.target.gpu
    out = Path(f"qwen35-for-{release}")
    if out.resolve().is_relative_to(folder.resolve()):
        out = folder.resolve().parent / out
    words = ["trtllm-qwen35", "convert", str(folder), str(out), "--trtllm", str(release), *flags]
    if gpu and gpu.sm >= OLDEST_SM:  # `convert` refuses a GPU that the host does not run on.
        words += ["--gpu", f"sm{gpu.sm}:{round(gpu.memory_bytes / 2**30)}GiB"]
    return shlex.join(words)


def converting(plan: Plan, purpose: str = "") -> Change:
    partial = _tower_is_partial(plan)
    return Change(purpose + _convert_command(plan, text_only=partial), converts=True, drops_vision=partial)


def architecture(plan: Plan) -> Iterator[Finding]:
    """Yields an error if the host can't load this architecture, which no conversion can fix."""
    release = plan.target.host.release
    if release and since.DENSE.lacks(release) and not plan.checkpoint.config.num_experts:
        message = f"TensorRT-LLM {release} has its own Qwen3.5, which does not load dense models yet"
        fix = [use_release(since.DENSE), CLASSIC_RELEASE]
        yield error("model-needs-host", message, fix, forceable=True)


def acceptance(plan: Plan) -> Iterator[Finding]:
    checkpoint, release = plan.checkpoint, plan.target.host.release
    assert release is not None
    if hopeless := list(architecture(plan)):
        yield from hopeless
        return
    raw = checkpoint.raw_config
    labels = {checkpoint.label_of(module.parts[0]) for module in plan.modules} - {""}
    causes: list[str | Doubt] = [
        *_names(checkpoint),
        *config_causes(plan),
        *_tokenizer(plan),
        *_weights(checkpoint, release),
        *_dialect(plan, raw, release, labels),
        *_labelling(plan, release),
    ]
    if _tower_is_partial(plan):
        causes.append("it needs the whole vision tower, and some of it is missing")
    certain = [cause for cause in causes if not isinstance(cause, Doubt)]
    if certain:
        message = f"TensorRT-LLM {release} would reject or misread this checkpoint: {'; '.join(certain)}"
        yield error("needs-convert", message, converting(plan), forceable=True)
    elif causes:
        doubts = "; ".join(map(str, causes))
        message = f"TensorRT-LLM {release} may reject or misread this checkpoint: {doubts}"
        yield warning("needs-convert", message, converting(plan))


def yarn(plan: Plan) -> Iterator[Finding]:
    """Warns that the host drops YaRN where the config has mRoPE's keys, as every released config does.

    It overwrites the config's `rope_type`.
    """
    stretch, file = dict(plan.checkpoint.config.yarn), plan.checkpoint.folder / "config.json"
    if not stretch:
        return
    rope = saved_rope(text_section(plan.checkpoint.raw_config))
    if has_mrope(rope):
        trained = int(stretch["original_max_position_embeddings"])
        message = (
            f"{plan.target.host} drops YaRN from a config with mRoPE, so the model is not"
            f" stretched beyond {trained} tokens, and differs from `smoke`'s reference"
        )
        fix = f'set rope_type to "default" and pass --max_seq_len {trained}, or use TensorRT-LLM 1.2.1'
        yield warning("yarn-ignored", message, fix, file)
