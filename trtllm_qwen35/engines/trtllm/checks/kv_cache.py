"""The type of the KV cache."""

import math
from collections.abc import Iterator

from ....changes import NO_SPECULATION, Change, remove_option, set_option, together
from ....checkpoint.names import Extra
from ....findings import Finding, error, note, warning
from ....hosts.options.values import Backend
from ....planning.plan import Plan
from ..kv_cache import OLDEST_FP8_SM, asks_for_fp8, paged_context_features, why_no_fp8

_WITHOUT = {
    "chunked prefill": set_option("enable_chunked_prefill", False),
    "block reuse": set_option("kv_cache_config.enable_block_reuse", False),
    "speculation": NO_SPECULATION,
}


def who_asks(plan: Plan) -> str:
    chosen = plan.target.options.kv_dtype != "auto"
    return "kv_cache_config.dtype" if chosen else plan.checkpoint.metadata.source


def keeping_fp8(plan: Plan) -> list[Change]:
    """Returns the fix that keeps FP8, on a GPU that has it. Without chunks, a prompt must fit in one step."""
    gpu, options = plan.target.gpu, plan.target.options
    steps = [_WITHOUT[feature] for feature in paged_context_features(options)]
    if options.chunked_prefill and (options.max_seq_len or math.inf) > options.max_num_tokens:
        steps.append(set_option("max_seq_len", options.max_num_tokens))
    return [together(*steps)] if gpu and gpu.sm >= OLDEST_FP8_SM else []


def unsupported_type(plan: Plan) -> Iterator[Finding]:
    chosen = plan.target.options.kv_dtype
    if chosen not in ("auto", "fp8"):
        message = f"kv_cache_config.dtype is {chosen}, and this model runs with auto or fp8"
        yield error("kv-cache-unsupported", message, remove_option("kv_cache_config.dtype"))


def chosen_type(plan: Plan) -> Iterator[Finding]:
    checkpoint, options, metadata = plan.checkpoint, plan.target.options, plan.checkpoint.metadata
    if plan.fp8_kv_cache:
        count = len(checkpoint.tensors.extras.get(Extra.KV_SCALES, ()))
        scales = "a scale of 1, as the checkpoint has none"
        if count:
            is_ours = plan.target.backend is Backend.PYTORCH and not plan.target.host.native
            ignored = f"a scale of 1, and not the {count} stored"
            scales = "the stored scales that are above 1" if is_ours else ignored
        yield note("kv-cache", f"the KV cache is FP8, as {who_asks(plan)} asks, with {scales}")
    elif asks_for_fp8(checkpoint, options):
        message = (
            f"the KV cache is {plan.dtype}, though {who_asks(plan)} asks for FP8, because {why_no_fp8(plan)}"
        )
        if options.kv_dtype == "auto":
            yield note("kv-cache", message)
        else:
            yield warning("kv-cache", message, [remove_option("kv_cache_config.dtype"), *keeping_fp8(plan)])
    elif metadata.kv_cache and options.kv_dtype == "auto":
        message = f"the KV cache is {plan.dtype}, because the declared {metadata.kv_cache} is not supported"
        fix = [] if why_no_fp8(plan) else [set_option("kv_cache_config.dtype", "fp8")]
        yield note("kv-cache", message, fix, metadata.source)
