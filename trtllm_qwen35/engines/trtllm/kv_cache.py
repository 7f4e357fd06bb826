"""Where the host's attention kernels can read an FP8 KV cache. Read from its C++.

Qwen3.5's heads are 256 wide, and its output gate needs a 16-bit attention output. A prompt that reads
earlier tokens from an FP8 cache has a kernel for that only on Hopper and data-centre Blackwell. Elsewhere
the host falls back to unfused attention, which takes tens of GiB and ignores the earlier chunks.
"""

from ...checkpoint import Checkpoint
from ...checkpoint.names import Extra
from ...checkpoint.shards import read_scalar
from ...hosts.options.values import SAVE_STATE, Backend, Options
from ...planning.plan import Plan
from .traits import can_chunk

OLDEST_FP8_SM = 89
_PAGED_FP8_SMS = (90, 100, 103)


def asks_for_fp8(checkpoint: Checkpoint, options: Options) -> bool:
    return checkpoint.metadata.kv_cache == "FP8" if options.kv_dtype == "auto" else options.kv_dtype == "fp8"


def paged_context_features(options: Options) -> list[str]:
    """Returns the features in use that make a prompt's attention read the KV cache."""
    features = {
        "chunked prefill": options.chunked_prefill,
        "block reuse": options.block_reuse,
        "speculation": options.speculation,
    }
    return [name for name, used in features.items() if used]


def why_no_fp8(plan: Plan) -> str:
    """Returns why an FP8 KV cache would not work, or an empty string if it would."""
    target, gpu, options = plan.target, plan.target.gpu, plan.target.options
    if gpu is None or target.backend is not Backend.PYTORCH or options.attn_backend not in (None, "TRTLLM"):
        return ""
    if gpu.sm < OLDEST_FP8_SM:
        return f"the host has no attention kernel for an FP8 KV cache on SM{gpu.sm}"
    features = paged_context_features(options)
    if features and gpu.sm not in _PAGED_FP8_SMS:
        listed = " and ".join(features)
        return f"the host has no attention kernel for an FP8 KV cache with {listed} on SM{gpu.sm}"
    if features and gpu.sm == 90 and plan.dtype == "float16":
        return "on SM90 the host reads an FP8 KV cache during prefill only for a bfloat16 model"
    if options.speculation and gpu.sm == 90 and not target.host.native:
        return "on SM90 this host's attention kernel for drafts and an FP8 KV cache may not compile"
    return ""


def may_add_chunks(plan: Plan) -> bool:
    """Whether chunked prefill would work. The cache may then be 16-bit, unless the user chose FP8."""
    target, options = plan.target, plan.target.options
    chose_fp8 = options.kv_dtype == "fp8" and plan.fp8_kv_cache
    loses_cache = chose_fp8 and why_no_fp8(plan.with_options(chunked_prefill=True))
    return can_chunk(target) and options.speculation != SAVE_STATE and not loses_cache


def calibrated_scales(checkpoint: Checkpoint) -> dict[str, float]:
    """Returns the FP8 cache's scale for each attention module that has one.

    The host's kernels use one scale for queries, keys and values. A checkpoint has none for the queries,
    which a small scale could clip, so no scale is below 1.
    """
    scales: dict[str, float] = {}
    for name, tensor in checkpoint.tensors.extras.get(Extra.KV_SCALES, {}).items():
        module = name.partition(".self_attn.")[0] + ".self_attn"
        scales[module] = max(scales.get(module, 1.0), read_scalar(tensor))
    return scales
