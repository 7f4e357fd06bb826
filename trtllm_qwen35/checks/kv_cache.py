"""The type of the KV cache."""

from collections.abc import Iterator

from ..changes import (
    NO_SPECULATION,
    Change,
    remove_option,
    set_option,
    together,
)
from ..checkpoint.names import Extra
from ..findings import Finding, error, note, warning
from ..planning.kv_cache import OLDEST_FP8_SM, asks_for_fp8, paged_context_features, why_no_fp8
from ..planning.plan import Plan
from .native import converting

_WITHOUT = {
    "chunked prefill": set_option("enable_chunked_prefill", False),
    "block reuse": set_option("kv_cache_config.enable_block_reuse", False),
    "speculation": NO_SPECULATION,
}


def _who_asks(plan: Plan) -> str:
    chosen = plan.target.options.kv_dtype != "auto"
    return "kv_cache_config.dtype" if chosen else plan.checkpoint.metadata.source


def _turning_off(plan: Plan) -> list[Change]:
    """The fix that keeps FP8, on a GPU that has one."""
    gpu, features = plan.target.gpu, paged_context_features(plan.target.options)
    return [together(*(_WITHOUT[feature] for feature in features))] if gpu and gpu.sm >= OLDEST_FP8_SM else []


def unsupported_type(plan: Plan) -> Iterator[Finding]:
    chosen = plan.target.options.kv_dtype
    if chosen not in ("auto", "fp8"):
        message = f"kv_cache_config.dtype is {chosen}, and this model runs with auto or fp8"
        yield error("kv-cache-unsupported", message, set_option("kv_cache_config.dtype", "fp8"))


def missing_kernel(plan: Plan) -> Iterator[Finding]:
    """On a native host, which has no option that overrides a checkpoint's FP8 cache."""
    if not plan.fp8_kv_cache or not (reason := why_no_fp8(plan.target)):
        return
    steps = []
    if plan.target.options.kv_dtype == "fp8":
        steps.append(remove_option("kv_cache_config.dtype"))
    if plan.checkpoint.metadata.kv_cache == "FP8":
        steps.append(converting(plan, "serve a copy that asks for a 16-bit cache: "))
    message = f"{_who_asks(plan)} asks for an FP8 KV cache, but {reason}: it would fail, or answer wrongly"
    fix = [*_turning_off(plan), together(*steps)]
    yield error("kv-cache-unsupported", message, fix, forceable=True)


def chosen_type(plan: Plan) -> Iterator[Finding]:
    checkpoint, options, metadata = plan.checkpoint, plan.target.options, plan.checkpoint.metadata
    if plan.fp8_kv_cache:
        count = len(checkpoint.tensors.extras.get(Extra.KV_SCALES, ()))
        scales = f"the host uses none of the {count} stored" if count else "the checkpoint has none"
        yield note("kv-cache", f"the KV cache is FP8, as {_who_asks(plan)} asks, with a scale of 1: {scales}")
    elif asks_for_fp8(checkpoint, options):
        message = (
            f"the KV cache is {plan.dtype}, though {_who_asks(plan)} asks for FP8, "
            f"because {why_no_fp8(plan.target)}"
        )
        fix = _turning_off(plan)
        if options.kv_dtype == "fp8":
            fix.append(remove_option("kv_cache_config.dtype"))
        yield (note if options.kv_dtype == "auto" else warning)("kv-cache", message, fix)
    elif metadata.kv_cache and options.kv_dtype == "auto":
        message = f"the KV cache is {plan.dtype}, because the declared {metadata.kv_cache} is not supported"
        fix = [] if why_no_fp8(plan.target) else [set_option("kv_cache_config.dtype", "fp8")]
        yield note("kv-cache", message, fix, metadata.source)
