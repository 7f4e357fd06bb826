"""Whether a native host can resume a prompt from its recurrent state: between chunks, or from a prefix."""

from collections.abc import Iterator

from ..changes import (
    set_option,
    use_release,
)
from ..findings import Finding, note, warning
from ..hosts.capabilities import SINCE
from ..planning.plan import Plan


def chunked_prefill(plan: Plan) -> Iterator[Finding]:
    target, since = plan.target, SINCE["chunked_state"]
    if not target.options.chunked_prefill or target.can_chunk:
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
