"""Whether a native host can resume a prompt from its recurrent state: between chunks, or from a prefix."""

from collections.abc import Iterator

from ....changes import set_option, use_release
from ....findings import Finding, note, size, warning
from ....hosts.capabilities import SINCE
from ....hosts.options.values import UNSET_BATCH_SIZE
from ....planning.plan import Plan
from ...trtllm.kv_cache import why_no_fp8
from ...trtllm.traits import can_chunk


def chunked_prefill(plan: Plan) -> Iterator[Finding]:
    target, since = plan.target, SINCE["chunked_state"]
    if not target.options.chunked_prefill or can_chunk(target):
        return
    fault = "the recurrent state at each chunk, so a prompt that is split gets a wrong answer and no error"
    if target.host.chunked_state is None:
        message = f"{target.host} may clear {fault}; {since.doubt}"
    else:
        message = f"{target.host} clears {fault}"
    fix = [set_option("enable_chunked_prefill", False), use_release(since)]
    yield warning("chunked-prefill", message, fix)


def block_reuse(plan: Plan) -> Iterator[Finding]:
    host, interval = plan.target.host, plan.target.options.snapshot_interval
    if not plan.target.options.block_reuse:
        return
    if not host.state_snapshots:
        message = f"reuse needs snapshots of the recurrent state, which came in {SINCE['state_snapshots']}"
        yield warning("block-reuse", message, set_option("kv_cache_config.enable_block_reuse", False))
    elif plan.fp8_kv_cache and why_no_fp8(plan.target):
        return  # The cache's own error says whether reuse can stay.
    elif interval is None and host.snapshot_policy:
        fix = set_option("kv_cache_config.mamba_state_config.periodic_snapshot_interval", 256)
        yield warning("block-reuse", "the host turns reuse off, because no snapshot policy is set", fix)
    elif interval is None and host.snapshot_policy is None:
        message = f"the host may turn reuse off without a snapshot interval; {SINCE['snapshot_policy'].doubt}"
        yield warning("block-reuse", message, set_option("kv_cache_config.mamba_state_cache_interval", 256))
    elif interval != 0:
        yield note(
            "block-reuse", f"prefixes are reused in steps of {interval or 256} tokens; shorter ones never are"
        )


def default_batch(plan: Plan) -> Iterator[Finding]:
    """On a classic host we choose a batch size that fits. A native one keeps its own."""
    options, needs = plan.target.options, plan.memory
    state = UNSET_BATCH_SIZE * needs.state_per_sequence
    if (
        options.max_batch_size is None
        and needs.free is not None
        and needs.state_per_sequence <= needs.free < state
    ):
        message = (
            f"the host's default max_batch_size, {UNSET_BATCH_SIZE}, "
            f"reserves {size(state)} of recurrent state, "
            f"and {size(needs.free)} are free; `trtllm-qwen35 serve` lowers it, "
            "and plain trtllm-serve does not"
        )
        yield warning("default-batch-too-large", message, set_option("max_batch_size", plan.batch_size))
