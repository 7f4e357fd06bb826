"""Whether weights and recurrent state fit on the GPU."""

from collections.abc import Iterator

from ..changes import (
    CLASSIC_RELEASE,
    NO_SPECULATION,
    ON_LLAMA_CPP,
    Change,
    set_option,
    set_switch,
    use_release,
)
from ..findings import Finding, error, note, size, warning
from ..hosts.capabilities import SINCE
from ..hosts.options.values import UNSET_BATCH_SIZE
from ..planning.defaults import fitting_memory_fraction
from ..planning.kernel import Reason
from ..planning.kv_cache import why_no_fp8
from ..planning.memory import RESERVE_BYTES, Memory, batch_size, estimate_memory
from ..planning.plan import Plan

_GPU_COUNTS = (2, 4, 8, 16, 32)


def _ways_to_shrink(plan: Plan) -> Iterator[Change]:
    reasons = {obstacle.reason for unit in plan.units if unit.dequantized for obstacle in unit.obstacles}
    options, needs = plan.target.options, estimate_memory(plan)
    if Reason.SWITCHED_OFF in reasons:
        yield set_switch("humming", True, "keeps the weights packed")
    if Reason.WEIGHT_ONLY in reasons:
        yield set_switch("w4a4", True, "keeps NVFP4 packed, and rounds its activations to 4 bits too")
        yield use_release(SINCE["weight_only_nvfp4"])
    if options.speculation:
        yield NO_SPECULATION
    if options.attention_dp:
        yield set_option("enable_attention_dp", False)
    if plan.target.native and any(unit.dequantized for unit in plan.units):
        yield CLASSIC_RELEASE
    room = needs.weights + (needs.free or 0)
    enough = [count for count in _GPU_COUNTS if count * room > needs.weights * options.tp_size]
    for count in [count for count in enough if count > options.tp_size][:2]:
        yield set_option("tensor_parallel_size", count)
    yield ON_LLAMA_CPP


def _reservation(plan: Plan, needs: Memory) -> str:
    batch = batch_size(plan, needs)
    state = size(batch * needs.state_per_sequence)
    return f"max_batch_size {batch} reserves {state} of {plan.state_dtype} recurrent state"


def fit(plan: Plan) -> Iterator[Finding]:
    gpu, needs = plan.target.gpu, estimate_memory(plan)
    if gpu is None or needs.free is None:
        return
    batch = batch_size(plan, needs)
    if needs.free < needs.per_sequence:
        message = (
            f"the weights take {size(needs.weights)} a GPU and the runtime about {size(RESERVE_BYTES)}; "
            f"{gpu.name} has {size(gpu.memory_bytes)}"
        )
        yield error("weights-too-large", message, list(_ways_to_shrink(plan)), forceable=True)
    elif needs.free < batch * needs.per_sequence:
        message = _reservation(plan, needs)
        if needs.workspace_per_sequence:
            message += f" and needs {size(batch * needs.workspace_per_sequence)} during a step"
        message += f"; {size(needs.free)} are free after the weights on {gpu.name}"
        fix = [
            set_option("max_batch_size", needs.default_batch_size(plan.target.options.max_num_tokens)),
            set_option("kv_cache_config.mamba_ssm_cache_dtype", "bfloat16"),
        ]
        yield error("state-too-large", message, fix, forceable=True)


def memory_note(plan: Plan) -> Finding:
    """For the log of a load. `check` has these figures in its summary."""
    needs = estimate_memory(plan)
    message = f"the weights take {size(needs.weights)} a GPU; {_reservation(plan, needs)}"
    return note("memory", f"{message}; kv_cache_config.mamba_ssm_cache_dtype changes its type")


def headroom(plan: Plan) -> Iterator[Finding]:
    return (default.finding for default in fitting_memory_fraction(plan))


def native_default(plan: Plan) -> Iterator[Finding]:
    """On a classic host we choose a batch size that fits. A native one keeps its own."""
    options, needs = plan.target.options, estimate_memory(plan)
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
        yield warning(
            "default-batch-too-large", message, set_option("max_batch_size", batch_size(plan, needs))
        )


def context(plan: Plan) -> Iterator[Finding]:
    options, needs = plan.target.options, estimate_memory(plan)
    tokens = needs.longest_context(batch_size(plan, needs), options.memory_fraction)
    if tokens and options.max_seq_len and tokens < options.max_seq_len:
        message = f"the KV cache holds about {tokens} tokens, fewer than max_seq_len {options.max_seq_len}"
        fix = [set_option("max_seq_len", tokens)]
        if not plan.fp8_kv_cache and not why_no_fp8(plan.target):
            fix.append(set_option("kv_cache_config.dtype", "fp8"))
        yield warning("context-too-long", message, fix)
