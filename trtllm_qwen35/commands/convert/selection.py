"""Decides what the output holds: which tensors, which of them decoded, and in whose conventions."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...checkpoint import Checkpoint
from ...checkpoint.layout import EMBEDDING
from ...checkpoint.metadata import MIXED
from ...checkpoint.names import Extra, patterns_of
from ...checkpoint.parts import MtpHead
from ...findings import Finding, first_few, note, refusal, size
from ...formats import FLOATS, NVFP4, PLAIN, Linear, Quantizer, Stored, Table, fp8_block
from ...hosts.gpus import FP8_SM
from ...hosts.options.values import Backend
from ...planning.kv_cache import why_no_fp8
from ...planning.native import best_labelling
from ...planning.native_nvfp4 import missing_kernel
from ...planning.plan import Plan, make_plan
from ...planning.target import Target
from .input_scales import with_input_scales
from .request import ConvertRequest

DTYPE_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


@dataclass(frozen=True)
class Selection:
    checkpoint: Checkpoint
    plan: Plan
    mtp: MtpHead | None
    linears: tuple[Linear, ...]
    plain: dict[str, Stored]
    labels: dict[str, str]
    """The `quant_algo` of each linear that stays quantized."""
    decoded: dict[str, str]
    """Why, for each quantized linear that doesn't."""
    dtype: str
    casts: bool
    """Whether unquantized tensors are converted to `dtype` too."""
    nested: bool
    """Whether this is a multimodal model, with `text_config` and the prefix `model.language_model`."""
    quantizer: Quantizer
    mixed: bool
    kv_cache: str
    for_native_host: bool
    filled: tuple[str, ...]
    """The linears that get another's activation scale."""


def _why_decoded(plan: Plan, beside: list[Linear]) -> dict[str, str]:
    """`beside` has the linears of the vision tower and of the MTP head."""
    checkpoint, target = plan.checkpoint, plan.target
    reasons: dict[str, str] = {}
    for unit in plan.units:
        reason = unit.why_dequantized
        if not reason and target.native and target.gpu:
            if unit.runs_as is NVFP4:
                gap = missing_kernel(plan, unit)
                reason = gap.text if gap else ""
            elif target.gpu.sm < FP8_SM:
                reason = f"the host has no kernel for {unit.runs_as.name} on SM{target.gpu.sm}"
        if reason:
            reasons |= {part.name: reason for part in unit.parts if part.format is not PLAIN}
    if target.native:
        kept = {checkpoint.label_of(p) for p in checkpoint.all_linears() if p.name not in reasons}
        in_the_head = checkpoint.mtp.linears if checkpoint.mtp else {}
        for linear in beside:
            fits = linear.name in in_the_head and checkpoint.label_of(linear) in kept
            if linear.format is not PLAIN and not fits:
                reasons[linear.name] = "the host loads these only unquantized"
    return reasons


def _loses_kv_cache(plan: Plan) -> bool:
    """A native host can't be told to ignore a declared FP8 cache, and long prompts need chunks."""
    chunked = replace(plan.target, options=replace(plan.target.options, chunked_prefill=True))
    return plan.target.native and bool(why_no_fp8(chunked))


def _quantizer(checkpoint: Checkpoint, kept: list[Linear], labels: set[str], native_host: bool) -> Quantizer:
    if native_host:  # the two that every native release reads
        return Quantizer.QWEN_FP8 if labels == {fp8_block.LABEL} else Quantizer.MODELOPT
    # compressed-tensors and per-tensor `fp8` store 8-bit weights under ModelOpt's names.
    declared = checkpoint.metadata.quantizer
    fp8 = declared if declared in (Quantizer.COMPRESSED, Quantizer.QWEN_FP8) else Quantizer.MODELOPT
    if any(linear.quantizer is Quantizer.COMPRESSED for linear in kept):
        fp8 = Quantizer.COMPRESSED
    found = {
        fp8 if p.weight.dtype in ("F8_E4M3", "I8") and p.quantizer is Quantizer.MODELOPT else p.quantizer
        for p in kept
    }
    if len(found) > 1:
        message = f"no one config describes tensors of {' and '.join(sorted(q.value for q in found))}"
        raise refusal("format-unsupported", message, "add --to bf16", checkpoint.folder)
    return found.pop() if found else Quantizer.MODELOPT


def select(checkpoint: Checkpoint, request: ConvertRequest) -> Selection:
    target = request.target
    filled: tuple[str, ...] = ()
    if target and target.native and not request.dtype:
        checkpoint, filled = with_input_scales(checkpoint)
    plan = make_plan(checkpoint, target or Target(Backend.TRANSFORMERS))
    native_host = plan.target.native
    others = [] if request.text_only else [part for part in (checkpoint.vision, checkpoint.mtp) if part]
    beside = [linear for other in others for linear in other.linears.values()]
    linears = (*checkpoint.all_linears(), *beside)
    quantized = [linear for linear in linears if linear.format is not PLAIN]
    if request.dtype:
        decoded = {linear.name: "as --to asks" for linear in quantized}
    else:
        decoded = _why_decoded(plan, beside) if target else {}
    kept = [linear for linear in quantized if linear.name not in decoded]
    labels = {linear.name: checkpoint.label_of(linear) for linear in kept}

    # The cache's format is part of the quantization metadata, and goes with the last quantized weight.
    keeps_metadata = bool(kept) or not (request.dtype or target)
    plain = checkpoint.tensors.plain | {name: t for other in others for name, t in other.plain.items()}
    keeps_kv_cache = keeps_metadata and not _loses_kv_cache(plan)
    if keeps_kv_cache:
        plain |= checkpoint.tensors.extras.get(Extra.KV_SCALES, {})
    else:
        plain = {name: t for name, t in plain.items() if not name.endswith(("k_scale", "v_scale"))}
    unknown = [str(tensor) for tensor in plain.values() if tensor.dtype not in FLOATS]
    if unknown and not keeps_metadata:
        message = f"{first_few(unknown, 2)} is in no known format, and can't be decoded"
        raise refusal("format-unsupported", message, "add --text-only", checkpoint.folder)

    mixed = checkpoint.metadata.algorithm == MIXED
    if native_host:
        mixed = best_labelling(checkpoint, plan.target.host.release).mixed
    multimodal = checkpoint.has_vision and isinstance(checkpoint.raw_config.get("vision_config"), dict)
    stored_dtype = DTYPE_NAMES[plain[EMBEDDING].dtype]
    # A native host runs in the config's dtype, and its kernels take no float32.
    cast_to = request.dtype or ("bfloat16" if native_host and stored_dtype == "float32" else None)
    return Selection(
        checkpoint=checkpoint,
        plan=plan,
        mtp=None if request.text_only else checkpoint.mtp,
        linears=linears,
        plain=plain,
        labels=labels,
        decoded=decoded,
        dtype=cast_to or stored_dtype,
        casts=cast_to is not None,
        nested=multimodal and not request.text_only,
        quantizer=_quantizer(checkpoint, kept, set(labels.values()), native_host),
        mixed=mixed or len(set(labels.values())) > 1,
        kv_cache=checkpoint.metadata.kv_cache if keeps_kv_cache else "",
        for_native_host=native_host,
        filled=filled,
    )


def changes(selection: Selection) -> Iterator[Finding]:
    """Each way in which the output holds less, or other values, than the source."""
    checkpoint = selection.checkpoint
    by_reason: dict[str, list[str]] = defaultdict(list)
    for name, reason in selection.decoded.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        modules = first_few(patterns_of(names), 6)
        yield note("dequantized", f"dequantized to {selection.dtype}: {modules}; {reason}")
    if isinstance(checkpoint.tensors.plain[EMBEDDING], Table):
        yield note(
            "dequantized", f"dequantized to {selection.dtype}: the embedding; no engine runs it packed"
        )
    if selection.filled:
        message = (
            f"{first_few(selection.filled, 2)} had no activation scale, and got the largest of their layer"
        )
        yield note("scale-filled", message)
    if selection.for_native_host and selection.casts and checkpoint.tensors.plain[EMBEDDING].dtype == "F32":
        yield note(
            "converted", f"float32 weights are rounded to {selection.dtype}, as the host's kernels need"
        )
    written = {*selection.plain, *(linear.name for linear in selection.linears)}
    for group in checkpoint.tensors.extras.values():
        left = {n: t for n, t in group.items() if n not in written and n.rpartition(".")[0] not in written}
        if left:
            total = size(sum(tensor.nbytes for tensor in left.values()))
            yield note("not-converted", f"left out: {first_few(list(left), 1)} ({total})")
    if checkpoint.metadata.kv_cache and not selection.kv_cache:
        message = f"the output no longer asks for an {checkpoint.metadata.kv_cache} KV cache"
        if _loses_kv_cache(selection.plan):
            yield note("kv-cache", f"{message}, which on this GPU rules out chunked prefill")
        else:
            yield note("kv-cache", message, "kv_cache_config: {dtype: fp8}")
