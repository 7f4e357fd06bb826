"""Decides what the output holds: which tensors, which of them decoded, and in whose conventions."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ...checkpoint import Checkpoint
from ...checkpoint.layout import EMBEDDING
from ...checkpoint.names import Extra, patterns_of
from ...checkpoint.parts import MtpHead
from ...engines.base import Loader
from ...engines.selection import select_engine
from ...findings import Finding, first_few, note, refusal, size
from ...formats import FLOATS, PLAIN, Linear, QuantizedEmbedding, Quantizer, TensorInfo, fp8_block
from ...hosts.options.values import Backend
from ...planning.plan import Plan
from ...planning.planner import plan_on
from ...planning.target import Target
from .request import ConvertRequest

DTYPE_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


@dataclass(frozen=True)
class Selection:
    checkpoint: Checkpoint
    plan: Plan
    mtp: MtpHead | None
    linears: tuple[Linear, ...]
    plain: dict[str, TensorInfo]
    labels: dict[str, str]
    """The `quant_algo` of each linear that stays quantized."""
    decoded: dict[str, str]
    """The reason for decoding each quantized linear that does not stay quantized."""
    dtype: str
    casts: bool
    """Whether unquantized tensors are converted to `dtype` too."""
    nested: bool
    """Whether this is a multimodal model, with `text_config` and the prefix `model.language_model`."""
    quantizer: Quantizer
    mixed: bool
    kv_cache: str
    loader: Loader
    filled: tuple[str, ...]
    """The linears that get another's activation scale."""


def _quantizer(checkpoint: Checkpoint, kept: list[Linear], labels: set[str], loader: Loader) -> Quantizer:
    if loader.is_strict:  # Every native release reads these two dialects.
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
    engine = select_engine(planned := target or Target(Backend.TRANSFORMERS))
    loader = engine.loader
    checkpoint, filled = (checkpoint, ()) if request.dtype else loader.with_input_scales(checkpoint)
    plan = plan_on(engine, checkpoint, planned)
    others = [] if request.text_only else [part for part in (checkpoint.vision, checkpoint.mtp) if part]
    beside = [linear for other in others for linear in other.linears.values()]
    linears = (*checkpoint.all_linears(), *beside)
    quantized = [linear for linear in linears if linear.format is not PLAIN]
    if request.dtype:
        decoded = {linear.name: "as --to asks" for linear in quantized}
    else:
        decoded = loader.why_decoded(plan, beside) if target else {}
    kept = [linear for linear in quantized if linear.name not in decoded]
    labels = {linear.name: checkpoint.label_of(linear) for linear in kept}

    # The cache's format is part of the quantization metadata, and goes with the last quantized weight.
    keeps_metadata = bool(kept) or not (request.dtype or target)
    plain = checkpoint.tensors.plain | {name: t for other in others for name, t in other.plain.items()}
    keeps_kv_cache = keeps_metadata and not loader.drops_kv_cache(plan)
    if keeps_kv_cache:
        plain |= checkpoint.tensors.extras.get(Extra.KV_SCALES, {})
    else:
        plain = {name: t for name, t in plain.items() if not name.endswith(("k_scale", "v_scale"))}
    unknown = [str(tensor) for tensor in plain.values() if tensor.dtype not in FLOATS]
    if unknown and not keeps_metadata:
        message = f"{first_few(unknown, 2)} is in no known format, and can't be decoded"
        raise refusal("format-unsupported", message, "add --text-only", checkpoint.folder)

    multimodal = checkpoint.has_vision and isinstance(checkpoint.raw_config.get("vision_config"), dict)
    stored_dtype = DTYPE_NAMES[plain[EMBEDDING].dtype]
    # A native host runs in the config's dtype, and its kernels take no float32.
    cast_to = request.dtype or ("bfloat16" if loader.is_strict and stored_dtype == "float32" else None)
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
        quantizer=_quantizer(checkpoint, kept, set(labels.values()), loader),
        mixed=loader.labels_as_mixed(plan) or len(set(labels.values())) > 1,
        kv_cache=checkpoint.metadata.kv_cache if keeps_kv_cache else "",
        loader=loader,
        filled=filled,
    )


def changes(selection: Selection, *, links: bool) -> Iterator[Finding]:
    """Yields a note for each way in which the output holds less, or other values, than the source."""
    checkpoint = selection.checkpoint
    by_reason: dict[str, list[str]] = defaultdict(list)
    for name, reason in selection.decoded.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        modules = first_few(patterns_of(names), 6)
        yield note("dequantized", f"dequantized to {selection.dtype}: {modules}; {reason}")
    if isinstance(checkpoint.tensors.plain[EMBEDDING], QuantizedEmbedding):
        message = f"dequantized to {selection.dtype}: the embedding; no engine runs it packed"
        yield note("dequantized", message)
    if selection.filled:
        which = first_few(selection.filled, 2)
        message = f"{which} had no activation scale, and got the largest of their layer"
        yield note("scale-filled", message)
    if selection.loader.is_strict and selection.casts and checkpoint.tensors.plain[EMBEDDING].dtype == "F32":
        message = f"float32 weights are rounded to {selection.dtype}, as the host's kernels need"
        yield note("converted", message)
    written = {*selection.plain, *(linear.name for linear in selection.linears)}
    for group in () if links else checkpoint.tensors.extras.values():
        left = {n: t for n, t in group.items() if n not in written and n.rpartition(".")[0] not in written}
        if left:
            total = size(sum(tensor.nbytes for tensor in left.values()))
            yield note("not-converted", f"left out: {first_few(list(left), 1)} ({total})")
    if checkpoint.metadata.kv_cache and not selection.kv_cache:
        message = f"the output no longer asks for an {checkpoint.metadata.kv_cache} KV cache"
        if selection.loader.drops_kv_cache(selection.plan):
            yield note("kv-cache", f"{message}, which on this GPU rules out chunked prefill")
        else:
            yield note("kv-cache", message, "kv_cache_config: {dtype: fp8}")
