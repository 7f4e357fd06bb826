"""Whether our model on the PyTorch backend reuses prefixes."""

import os
from collections.abc import Iterator

from ...changes import set_option
from ...findings import Finding, note, size, warning
from ...hosts.options.values import KV, SAVE_STATE
from ...planning.plan import Plan
from ...planning.snapshots import pool_slabs
from ..trtllm.kv_cache import may_add_chunks


def _obstacles(plan: Plan) -> Iterator[str]:
    options, host = plan.target.options, plan.target.host
    if options.pp_size > 1:
        yield "pipeline stages would not agree on the snapshots"
    if options.speculation == SAVE_STATE:
        yield "SaveState must see every token"
    if options.attn_backend not in (None, "TRTLLM"):
        yield f"attn_backend {options.attn_backend} can't read reused blocks"
    if options.attention_window:
        yield "max_attention_window drops a prompt's first blocks"
    if options.offloads_kv_cache and not host.awaits_offloading:
        yield "this host may read a block before it is back from host_cache_size's pool"
    if not host.block_publishing:
        yield "this host's KV cache lacks the methods that it needs"
    if options.chunked_prefill is False:
        yield "it needs chunked prefill, and enable_chunked_prefill is false"
    if not may_add_chunks(plan):
        yield "it needs a 16-bit KV cache on this GPU, and kv_cache_config.dtype is fp8"
    if not pool_slabs(plan):
        yield f"TRTLLM_QWEN35_SNAPSHOT_GIB has no room for a snapshot of {size(plan.state.nbytes)} a GPU"
    if os.environ.get("FORCE_DETERMINISTIC") == "1":
        yield "FORCE_DETERMINISTIC is set, and a reused prompt is rounded differently"


def reuses_prefixes(plan: Plan) -> bool:
    return plan.target.options.block_reuse is not False and not any(_obstacles(plan))


def unavailable(plan: Plan) -> Iterator[Finding]:
    wish = plan.target.options.block_reuse
    if wish is not False and (obstacle := next(_obstacles(plan), None)):
        message = f"prefix reuse is off, because {obstacle}"
        turn_off = set_option(f"{KV}.enable_block_reuse", False)
        yield warning("block-reuse", message, turn_off) if wish else note("block-reuse", message)
