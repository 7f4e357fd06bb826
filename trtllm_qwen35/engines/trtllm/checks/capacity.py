"""Whether weights and recurrent state fit on the GPU."""

from collections.abc import Iterator
from dataclasses import replace

from ....changes import (
    CLASSIC_RELEASE,
    NO_SPECULATION,
    ON_LLAMA_CPP,
    Change,
    set_option,
    set_switch,
    together,
)
from ....findings import Finding, error, note, size, warning
from ....hosts.options.values import Backend
from ....planning.choice import Reason
from ....planning.memory import RESERVE_BYTES, SHORT_CONTEXT, Memory
from ....planning.plan import Plan
from ....planning.planner import plan_on
from ....planning.target import Target
from ..defaults import fitting_memory_fraction
from ..kv_cache import may_add_chunks, why_no_fp8
from ..traits import runs_own_model
from .parallel import indivisible

_STEP_SIZES = (8192, 4096, 2048, 1024, 512)
_GPU_COUNTS = (2, 4, 8, 16, 32)
_SWITCHES = {
    Reason.SWITCHED_OFF: ("humming", "keeps the weights packed"),
    Reason.WEIGHT_ONLY: ("w4a4", "keeps NVFP4 packed, and rounds its activations to 4 bits too"),
}


def _weights_fit(plan: Plan, target: Target) -> bool:
    needs = plan_on(plan.engine, plan.checkpoint, target).memory
    return needs.free is not None and needs.free >= needs.per_sequence


def _ways_to_shrink(plan: Plan) -> Iterator[Change]:
    """Yields the changes with which the weights fit. llama.cpp runs on the CPU what does not."""
    target, options = plan.target, plan.target.options
    reasons = {why.reason for module in plan.modules if module.dequantized for why in module.obstacles}
    for reason, (switch, effect) in _SWITCHES.items():
        switched = replace(target, switches=replace(target.switches, **{switch: True}))
        if reason in reasons and _weights_fit(plan, switched):
            yield set_switch(switch, True, effect)
    if options.speculation and _weights_fit(plan, target.with_options(speculation=None)):
        yield NO_SPECULATION
    if options.attention_dp and _weights_fit(plan, target.with_options(attention_dp=False)):
        yield set_option("enable_attention_dp", False)
    room = plan.memory.weights + (plan.memory.free or 0)
    fits_as_stored = sum(plan.checkpoint.bytes_by_format().values()) < room * options.tp_size
    if runs_own_model(target) and fits_as_stored and plan.dtype != "float32":
        yield CLASSIC_RELEASE  # Our model keeps every weight packed.
    counts = (n for n in _GPU_COUNTS if n > options.tp_size and not indivisible(plan.checkpoint.config, n))
    for count in counts if target.backend is Backend.PYTORCH else ():
        if _weights_fit(plan, target.with_options(tp_size=count, attention_dp=False)):
            no_attention_dp = [set_option("enable_attention_dp", False)] if options.attention_dp else []
            yield together(set_option("tensor_parallel_size", count), *no_attention_dp)
            break
    yield ON_LLAMA_CPP


def _smaller_step(plan: Plan) -> Change | None:
    """Returns the largest of the usual steps that takes at most a third of what the weights leave."""
    for tokens in (count for count in _STEP_SIZES if count < plan.target.options.max_num_tokens):
        needs = plan.with_options(max_num_tokens=tokens).memory
        if (needs.free or 0) >= 2 * needs.step + needs.per_sequence:
            chunks = not plan.target.options.chunked_prefill and may_add_chunks(plan)
            with_chunks = [set_option("enable_chunked_prefill", True)] if chunks else []
            return together(set_option("max_num_tokens", tokens), *with_chunks)
    return None


def _reservation(plan: Plan, needs: Memory) -> str:
    batch = plan.batch_size
    state = size(batch * needs.state_per_sequence)
    return f"max_batch_size {batch} reserves {state} of {plan.state.dtype} recurrent state"


def fit(plan: Plan) -> Iterator[Finding]:
    gpu, needs = plan.target.gpu, plan.memory
    if gpu is None or needs.free is None:
        return
    batch = plan.batch_size
    is_cramped = needs.free < needs.per_sequence + SHORT_CONTEXT * needs.kv_per_token
    if is_cramped and (smaller := _smaller_step(plan)):
        message = (
            f"a step of max_num_tokens ({plan.target.options.max_num_tokens}) takes about "
            f"{size(needs.step)}, and {size(needs.free + needs.step)} are free after the weights on "
            f"{gpu.name}"
        )
        yield error("step-too-large", message, smaller, forceable=True)
    elif needs.free < needs.per_sequence:
        message = (
            f"the weights take {size(needs.weights)} a GPU and the runtime about "
            f"{size(RESERVE_BYTES + needs.step)}; {gpu.name} has {size(gpu.memory_bytes)}"
        )
        yield error("weights-too-large", message, list(_ways_to_shrink(plan)), forceable=True)
    elif needs.free < batch * needs.per_sequence:
        message = _reservation(plan, needs)
        if needs.workspace_per_sequence:
            message += f" and needs {size(batch * needs.workspace_per_sequence)} during a step"
        message += f"; {size(needs.free)} are free after the weights on {gpu.name}"
        fix = [set_option("max_batch_size", needs.default_batch_size(plan.target.options.max_num_tokens))]
        halved = plan_on(plan.engine, plan.checkpoint, plan.target.with_options(state_dtype="bfloat16"))
        if batch * halved.memory.per_sequence <= needs.free:
            fix.append(set_option("kv_cache_config.mamba_ssm_cache_dtype", "bfloat16"))
        yield error("state-too-large", message, fix, forceable=True)


def memory_note(plan: Plan) -> Finding:
    """Returns the note on memory that a load logs. `check` has these figures in its summary."""
    needs = plan.memory
    message = f"the weights take {size(needs.weights)} a GPU; {_reservation(plan, needs)}"
    return note("memory", f"{message}; kv_cache_config.mamba_ssm_cache_dtype changes its type")


def headroom(plan: Plan) -> Iterator[Finding]:
    return (default.finding for default in fitting_memory_fraction(plan))


def context(plan: Plan) -> Iterator[Finding]:
    options, needs = plan.target.options, plan.memory
    tokens = needs.longest_context(plan.batch_size, options.memory_fraction)
    if tokens and options.max_seq_len and tokens < options.max_seq_len:
        message = f"the KV cache holds about {tokens} tokens, fewer than max_seq_len {options.max_seq_len}"
        fix = [set_option("max_seq_len", tokens)]
        if not plan.fp8_kv_cache and not why_no_fp8(plan):
            fix.append(set_option("kv_cache_config.dtype", "fp8"))
        yield warning("context-too-long", message, fix)
