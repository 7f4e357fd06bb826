"""Whether a native host's recurrent state survives chunks, reuse and rejected drafts."""

from collections.abc import Iterator

from ....changes import CLASSIC_RELEASE, NO_SPECULATION, Change, set_option, use_release
from ....findings import Finding, error, note, size, warning
from ....hosts.capabilities import SINCE
from ....hosts.options.values import DEFAULT_SNAPSHOT_INTERVAL, SAVE_STATE, UNSET_BATCH_SIZE
from ....planning.plan import Plan
from ...trtllm.checks.speculation import mtp_head
from ...trtllm.kv_cache import why_no_fp8
from ...trtllm.request_options import ignored_fields
from ...trtllm.traits import can_chunk

_SUGGESTED_INTERVAL = 4096
"""At this many tokens apart, the released models' snapshots take less memory than their keys and values."""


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
    elif plan.fp8_kv_cache and why_no_fp8(plan):
        return  # The cache's own error says whether reuse can stay.
    elif interval is None and host.snapshot_policy:
        fix = set_option("kv_cache_config.mamba_state_config.periodic_snapshot_interval", _SUGGESTED_INTERVAL)
        yield warning("block-reuse", "the host turns reuse off, because no snapshot policy is set", fix)
    elif interval is None and host.snapshot_policy is None:
        message = f"the host may turn reuse off without a snapshot interval; {SINCE['snapshot_policy'].doubt}"
        fix = set_option("kv_cache_config.mamba_state_cache_interval", _SUGGESTED_INTERVAL)
        yield warning("block-reuse", message, fix)
    elif interval != 0:
        step = interval or DEFAULT_SNAPSHOT_INTERVAL
        yield note("block-reuse", f"prefixes are reused in steps of {step} tokens; shorter ones never are")


def default_batch(plan: Plan) -> Iterator[Finding]:
    """On a classic host we choose a batch size that fits. A native one keeps its own."""
    options, needs = plan.target.options, plan.memory
    state = UNSET_BATCH_SIZE * needs.state_per_sequence
    is_unset = options.max_batch_size is None
    if is_unset and needs.free is not None and needs.state_per_sequence <= needs.free < state:
        message = (
            f"the host's default max_batch_size, {UNSET_BATCH_SIZE}, reserves {size(state)} of recurrent "
            f"state, and {size(needs.free)} are free; `trtllm-qwen35 serve` lowers it, "
            "and plain trtllm-serve does not"
        )
        yield warning("default-batch-too-large", message, set_option("max_batch_size", plan.batch_size))


NATIVE_DRAFTS = ("MTP", "DFlash", "Eagle", "Eagle3")
"""Each `decoding_type` after whose rejected drafts a native host restores the recurrent state."""


def _needs(
    capability: str, has: bool | None, fault: str, way_out: Change = NO_SPECULATION
) -> Iterator[Finding]:
    fix = [way_out, use_release(SINCE[capability])]
    if has is None:
        yield warning("speculation-unsupported", f"this host may {fault}; {SINCE[capability].doubt}", fix)
    elif not has:
        yield error("speculation-unsupported", f"this host would {fault}", fix, forceable=True)


def _eagle3(plan: Plan) -> Iterator[Finding]:
    host = plan.target.host
    yield from _needs("eagle3", host.eagle3, "keep a rejected EAGLE3 draft in the recurrent state")
    if not plan.target.options.attention_dp:
        fault = "fail while it sizes the cache for an EAGLE3 draft without attention DP"
        way_out = set_option("enable_attention_dp", True) if host.eagle3 else NO_SPECULATION
        yield from _needs("eagle3_without_attention_dp", host.eagle3_without_attention_dp, fault, way_out)


def native_drafting(plan: Plan) -> Iterator[Finding]:
    host, kind = plan.target.host, plan.target.options.speculation
    if kind in (None, SAVE_STATE):
        return
    if kind not in NATIVE_DRAFTS:
        message = f"this host is not known to undo recurrent state after a rejected {kind} draft"
        yield error("speculation-unsupported", message, NO_SPECULATION, forceable=True)
    elif kind == "MTP" and not host.mtp:
        fix = [NO_SPECULATION, use_release(SINCE["mtp"]), CLASSIC_RELEASE]
        yield error("speculation-unsupported", f"{host} has no MTP for Qwen3.5", fix)
    elif kind == "MTP":
        yield from mtp_head(plan)
    else:
        if kind == "DFlash":
            yield from _needs("dflash", host.dflash, "keep a rejected DFlash draft in the recurrent state")
        else:
            yield from _eagle3(plan)
        yield note("not-checked", "the draft model was not read, and its memory is not counted")


def ignored_request_fields(plan: Plan) -> Iterator[Finding]:
    if ignored := list(ignored_fields(plan.target)):
        message = f"with speculation, this host's server ignores {' and '.join(ignored)}"
        yield warning("fields-ignored", message, NO_SPECULATION)
