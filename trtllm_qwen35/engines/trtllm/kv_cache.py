"""Where the host's attention kernels can read an FP8 KV cache. Read from its C++.

Qwen3.5's heads are 256 wide, and its output gate needs a 16-bit attention output. A prompt that reads
earlier tokens from an FP8 cache has a kernel for that only on Hopper and data-centre Blackwell. Elsewhere
the host falls back to unfused attention, which takes tens of GiB and ignores the earlier chunks.
"""

from ...checkpoint import Checkpoint
from ...hosts.options.values import SAVE_STATE, Backend, Options
from ...planning.plan import Plan
from ...planning.target import Target
from .traits import can_chunk, runs_own_model

OLDEST_FP8_SM = 89
_PAGED_FP8_SMS = (90, 100, 103)


def asks_for_fp8(checkpoint: Checkpoint, options: Options) -> bool:
    return checkpoint.metadata.kv_cache == "FP8" if options.kv_dtype == "auto" else options.kv_dtype == "fp8"


def paged_context_features(options: Options) -> list[str]:
    """The features in use that make a prompt's attention read the cache."""
    features = {
        "chunked prefill": options.chunked_prefill,
        "block reuse": options.block_reuse,
        "speculation": options.speculation,
    }
    return [name for name, used in features.items() if used]


def why_no_fp8(target: Target) -> str:
    """Empty where an FP8 KV cache works."""
    gpu, options = target.gpu, target.options
    if gpu is None or target.backend is not Backend.PYTORCH or options.attn_backend not in (None, "TRTLLM"):
        return ""
    if gpu.sm < OLDEST_FP8_SM:
        return f"the host has no attention kernel for an FP8 KV cache on SM{gpu.sm}"
    features = paged_context_features(options)
    if features and gpu.sm not in _PAGED_FP8_SMS:
        listed = " and ".join(features)
        return f"the host has no attention kernel for an FP8 KV cache with {listed} on SM{gpu.sm}"
    return ""


def may_add_chunks(plan: Plan) -> bool:
    """Whether chunked prefill would work. Our model then takes a 16-bit cache, unless the user chose FP8."""
    target, options = plan.target, plan.target.options
    keeps_fp8 = plan.fp8_kv_cache and (runs_own_model(target) or options.kv_dtype == "fp8")
    loses_cache = keeps_fp8 and why_no_fp8(target.with_options(chunked_prefill=True))
    return can_chunk(target) and options.speculation != SAVE_STATE and not loses_cache
