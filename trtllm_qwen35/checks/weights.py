"""What a load does to the weights, and exports that must not be served."""

from collections import defaultdict
from collections.abc import Iterator

from packaging.version import InvalidVersion, Version

from ..checkpoint.downloads import unfinished_shards
from ..checkpoint.identify import ADAPTER_CONFIG, merge_command
from ..checkpoint.names import Extra, patterns_of
from ..checkpoint.shards import read_scalar
from ..findings import Finding, error, first_few, note, size, warning
from ..formats import INT8, PLAIN, stored_bytes
from ..hosts.options.values import DTYPE_BYTES
from ..planning.choice import Reason
from ..planning.modules import ModuleSpec
from ..planning.plan import Plan

LAST_DAMAGED_AWQ = (0, 49)
HUMMING_FIX = "unset TRTLLM_QWEN35_HUMMING to keep them packed"
W4A4_FIX = "TRTLLM_QWEN35_W4A4=1 keeps weight-only NVFP4 packed, and rounds its activations to 4 bits too"
_FIXES = {Reason.SWITCHED_OFF: HUMMING_FIX, Reason.WEIGHT_ONLY: W4A4_FIX}
_NOT_LOADED = {
    Extra.VISION: "vision tower, which text requests do not use",
    Extra.MTP: "multi-token prediction head, which only speculation uses",
    Extra.ROPE_FREQUENCIES: "rotary frequencies, which the config determines",
    Extra.KV_SCALES: "KV cache scales",
    Extra.ATTENTION_CALIBRATION: "query scales and KV cache offsets, which only quantized attention uses",
}


def stored(plan: Plan) -> Iterator[Finding]:
    checkpoint = plan.checkpoint
    yield from checkpoint.findings
    if not checkpoint.headers_only:
        yield from unfinished_shards(checkpoint)
    if (checkpoint.folder / ADAPTER_CONFIG).is_file():
        message = "a LoRA adapter lies beside these weights, and is ignored: this serves the weights alone"
        fix = f"unless they include it, merge it: {merge_command(checkpoint.folder, checkpoint.folder)}"
        yield warning("lora-adapter", message, fix, checkpoint.folder / ADAPTER_CONFIG)
    # The tensor scales of routed experts are too many to read here, and are checked as they load.
    for linear in () if checkpoint.headers_only else checkpoint.tensors.linears.values():
        if linear.tensor_scale:
            read_scalar(linear.tensor_scale)  # This raises for a bad scale.
    experts = [module for module in plan.modules if module.is_experts]
    plain = [module for module in experts if module.parts[0].format is PLAIN]
    if checkpoint.metadata.algorithms and plain and len(plain) == len(experts):
        message = (
            f"this is labelled {', '.join(sorted(checkpoint.metadata.algorithms))}, "
            "but its routed experts are "
            f"not quantized: they take {size(sum(stored_bytes(module.parts) for module in plain))}"
        )
        yield warning("experts-unquantized", message, "export it again with ModelOpt 0.43 or later")


def _release_of(version: str) -> tuple[int, ...]:
    try:
        return Version(version).release[:2]
    except InvalidVersion:
        return ()


def awq(plan: Plan) -> Iterator[Finding]:
    checkpoint = plan.checkpoint
    labelled = any("AWQ" in algorithm for algorithm in checkpoint.metadata.algorithms)
    # SmoothQuant's INT8 has such scales too, but ModelOpt folds only AWQ's into the norms.
    smoothed = (p.pre_quant_scale for p in checkpoint.tensors.linears.values() if p.format is not INT8)
    if not labelled and not any(smoothed):
        return
    version = checkpoint.metadata.modelopt_version
    fix = "export the model again with NVFP4_MLP_ONLY_CFG, NVFP4_DEFAULT_CFG or FP8_DEFAULT_CFG"
    damage = "fold the smoothing scale into Qwen3.5's norms wrongly, and the file lacks what a repair needs"
    if _release_of(version) > LAST_DAMAGED_AWQ:
        message = f"ModelOpt {version} may still have the fault of AWQ exports up to 0.49, which {damage}"
        yield warning("awq-unverified", message, f"if the replies are poor, {fix}", checkpoint.folder)
    else:
        message = (
            f"this is an AWQ export of ModelOpt {version or '(version unknown)'}; those up to 0.49 {damage}"
        )
        yield error("awq-damaged", message, fix, checkpoint.folder, forceable=True)


def listed(modules: list[ModuleSpec]) -> str:
    return first_few(patterns_of(module.name for module in modules), 6)


def dequantized(plan: Plan, *, is_expected: bool = False) -> Iterator[Finding]:
    by_reason: dict[str, list[ModuleSpec]] = defaultdict(list)
    for module in plan.modules:
        if module.dequantized:
            by_reason[module.why_dequantized].append(module)
    total = sum(plan.checkpoint.bytes_by_format().values()) if by_reason else 0
    for reason, modules in by_reason.items():
        before = sum(stored_bytes(module.parts) for module in modules)
        count = sum(part.rows * part.columns for module in modules for part in module.parts)
        after = count * DTYPE_BYTES[plan.dtype]
        message = (
            f"dequantized to {plan.dtype}, from {size(before)} to {size(after)}: {listed(modules)}; {reason}"
        )
        costly = after - before > total / 4 and not is_expected
        reasons = {obstacle.reason for obstacle in modules[0].obstacles}
        fix = "; or ".join(fix for cause, fix in _FIXES.items() if cause in reasons)
        yield (warning if costly else note)("dequantized", message, fix)


def not_loaded(plan: Plan) -> Iterator[Finding]:
    loaded = {Extra.VISION: plan.loads_vision, Extra.MTP: plan.loads_mtp, Extra.KV_SCALES: plan.fp8_kv_cache}
    parts = [
        f"{_NOT_LOADED[kind]} ({size(sum(tensor.nbytes for tensor in tensors.values()))})"
        for kind, tensors in plan.checkpoint.tensors.extras.items()
        if not loaded.get(kind)
    ]
    if parts:
        yield note("not-loaded", "not loaded: " + "; ".join(parts))
