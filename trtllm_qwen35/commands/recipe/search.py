"""The plans to try for a recipe, the best first, each sized to its GPU."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ...checkpoint import Checkpoint
from ...checkpoint.config import has_mrope, saved_rope, text_section
from ...findings import refusal
from ...formats import NVFP4
from ...hosts.gpus import Gpu
from ...hosts.options.reader import as_autodeploy_takes
from ...hosts.options.values import Backend, Options
from ...planning.kv_cache import why_no_fp8
from ...planning.llama_cpp import plan_slots
from ...planning.memory import Memory, estimate_memory
from ...planning.plan import Plan, make_plan
from ...planning.target import Target
from ...planning.units import Kind
from .wishes import Goal, Wishes

DRAFT_TOKENS = 3
_WITHOUT_A_GPU = (16, 32768)  # batch size and context
_USEFUL_CONTEXT, _SHORT_CONTEXT = 32768, 8192
_LARGEST_STEP, _SMALL_STEP = 8192, 2048
_FEW_USERS = 8
_GPU_COUNTS = (1, 2, 4, 8, 16, 32)
_DATA_CENTRE_BLACKWELL = (100, 103)


def servable_context(checkpoint: Checkpoint, target: Target) -> int:
    """A native host sizes its RoPE table by `max_position_embeddings`, and drops YaRN beside mRoPE."""
    config = checkpoint.config
    if not target.native:
        return config.longest_context
    if config.yarn and has_mrope(saved_rope(text_section(checkpoint.raw_config))):
        return min(config.max_position_embeddings, int(dict(config.yarn)["original_max_position_embeddings"]))
    return config.max_position_embeddings


def context_goal(checkpoint: Checkpoint, target: Target, wishes: Wishes) -> int:
    """What a plan must hold before a larger batch or a further feature is worth its memory."""
    limit = servable_context(checkpoint, target)
    if wishes.context and wishes.context > limit:
        message = (
            f"a context of {wishes.context} tokens is longer than the {limit} that this host's RoPE serves"
        )
        raise refusal("context-too-long", message, f"--max_seq_len {limit}")
    return wishes.context or min(limit, _SHORT_CONTEXT if wishes.goal else _USEFUL_CONTEXT)


def _with_options(plan: Plan, options: Options) -> Plan:
    return replace(plan, target=replace(plan.target, options=options))


def system_bytes(gpu: Gpu) -> int:
    """What is left to a system that shares the GPU's memory."""
    return min(16 << 30, gpu.memory_bytes // 4)


def _fraction(plan: Plan, needs: Memory, batch: int) -> float:
    gpu, fraction = plan.target.gpu, min(plan.target.options.memory_fraction, needs.largest_fraction(batch))
    if gpu and gpu.shares_memory and needs.free is not None:
        room = needs.free - batch * needs.per_sequence - system_bytes(gpu)
        after_state = max(needs.free - batch * needs.state_per_sequence, 1)
        fraction = min(fraction, max(math.floor(100 * room / after_state), 0) / 100)
    return fraction


def _sized(plan: Plan, wishes: Wishes) -> Plan:
    """Gives up batch size until the goal's context fits, and then takes the longest that does."""
    options, needs = plan.target.options, estimate_memory(plan)
    goal = context_goal(plan.checkpoint, plan.target, wishes)
    batch, tokens = _WITHOUT_A_GPU[0], wishes.context or _WITHOUT_A_GPU[1]
    if needs.free is not None:
        batch = needs.default_batch_size(options.max_num_tokens // (options.draft_tokens + 1))
    if wishes.goal is Goal.LATENCY:
        batch = min(batch, _FEW_USERS)
    while needs.free is not None:
        tokens = needs.longest_context(batch, _fraction(plan, needs, batch)) or 0
        if tokens >= goal or batch == 1:
            break
        batch //= 2
    length = min(1 << max(tokens, 1).bit_length() - 1, servable_context(plan.checkpoint, plan.target))
    length = min(wishes.context, max(tokens, 1)) if wishes.context else length
    fraction = _fraction(plan, needs, batch) or options.memory_fraction
    options = replace(options, max_batch_size=batch, max_seq_len=length, memory_fraction=fraction)
    if not options.chunked_prefill:  # a prompt must fit in one step
        length = length if wishes.context else min(length, _LARGEST_STEP)
        options = replace(
            options, max_seq_len=length, max_num_tokens=max(length, batch * (options.draft_tokens + 1))
        )
    return _with_options(plan, options)


def _divisions(checkpoint: Checkpoint, target: Target, gpus: int, goal: Goal | None) -> Iterator[Options]:
    experts, width = checkpoint.config.num_experts, checkpoint.config.moe_intermediate_size
    whole_experts = gpus > 1 and experts > 0 and experts % gpus == 0
    if whole_experts and goal is Goal.THROUGHPUT and target.native:
        yield Options(tp_size=gpus, ep_size=gpus, attention_dp=True)
    if whole_experts and (goal is Goal.THROUGHPUT or width % (128 * gpus)):
        yield Options(tp_size=gpus, ep_size=gpus)
    yield Options(tp_size=gpus)
    for stages in range(2, gpus + 1):
        if gpus % stages == 0:
            yield Options(tp_size=gpus // stages, pp_size=stages)


def _drafting(checkpoint: Checkpoint, target: Target, options: Options, wishes: Wishes) -> Iterator[Options]:
    if wishes.eagle3:
        kind = "Eagle3" if target.native else "Eagle"
        yield replace(options, speculation=kind, draft_tokens=DRAFT_TOKENS, draft_model=wishes.eagle3)
    elif wishes.mtp:
        yield replace(options, speculation="MTP", draft_tokens=wishes.mtp)
    else:
        if wishes.goal is Goal.LATENCY and checkpoint.has_mtp and target.backend is Backend.PYTORCH:
            yield replace(options, speculation="MTP", draft_tokens=DRAFT_TOKENS)
        yield options


def _tuned(plan: Plan, goal: Goal | None) -> Plan:
    """As in NVIDIA's own files for this family, where the host has what they use."""
    target, options = plan.target, plan.target.options
    if goal is None or target.backend is not Backend.PYTORCH:
        return plan
    options = replace(options, graph_padding=target.host.safe_graph_padding and options.pp_size == 1)
    nvfp4_experts = any(unit.kind is Kind.EXPERTS and unit.runs_as is NVFP4 for unit in plan.units)
    if target.native and nvfp4_experts and target.gpu and target.gpu.sm in _DATA_CENTRE_BLACKWELL:
        options = replace(options, moe_backend="CUTEDSL" if options.attention_dp else "TRTLLM")
    return _with_options(plan, options)


def _cache_types(plan: Plan, wishes: Wishes) -> Iterator[Plan]:
    """An FP8 cache costs accuracy, so unless the checkpoint asks for it, only throughput has it first."""
    options = plan.target.options
    if plan.fp8_kv_cache and why_no_fp8(plan.target):  # a native host, which would keep FP8 regardless
        yield _with_options(
            plan, replace(options, chunked_prefill=False, block_reuse=False, max_num_tokens=_LARGEST_STEP)
        )
        return
    halved = _with_options(plan, replace(options, kv_dtype="fp8"))
    if plan.fp8_kv_cache or not halved.fp8_kv_cache or why_no_fp8(halved.target) or plan.target.gpu is None:
        yield plan
    else:
        yield from (halved, plan) if wishes.goal is Goal.THROUGHPUT else (plan, halved)


def _for_llama_cpp(checkpoint: Checkpoint, target: Target, gpus: int, wishes: Wishes) -> Iterator[Plan]:
    plan = make_plan(checkpoint, replace(target, options=Options(tp_size=gpus, max_seq_len=wishes.context)))
    for batch in (16, 8, 4, 2, 1)[{Goal.THROUGHPUT: 0, None: 2, Goal.LATENCY: 4}[wishes.goal] :]:
        options = replace(plan.target.options, max_batch_size=batch)
        slots = plan_slots(_with_options(plan, options))
        if slots.fits or batch == 1:
            yield _with_options(plan, replace(options, max_seq_len=slots.context))


def gpu_counts(target: Target, wishes: Wishes) -> tuple[int, ...]:
    several = target.gpu is not None and target.backend is Backend.PYTORCH
    return (wishes.gpus,) if wishes.gpus else _GPU_COUNTS if several else (1,)


def candidates(checkpoint: Checkpoint, target: Target, gpus: int, wishes: Wishes) -> Iterator[Plan]:
    if target.backend is Backend.LLAMA_CPP:
        yield from _for_llama_cpp(checkpoint, target, gpus, wishes)
        return
    small = target.gpu is None or target.gpu.memory_bytes < 40 << 30
    reuses = target.native and target.can_chunk and target.host.state_snapshots and wishes.goal is None
    for division in _divisions(checkpoint, target, gpus, wishes.goal):
        common = replace(
            division,
            state_dtype="bfloat16",
            max_num_tokens=_SMALL_STEP if small else _LARGEST_STEP,
            chunked_prefill=target.can_chunk,
            block_reuse=reuses,
        )
        if target.backend is Backend.AUTODEPLOY:
            common = replace(as_autodeploy_takes(common, target.host), memory_fraction=0.8)
        for options in _drafting(checkpoint, target, common, wishes):
            plan = _tuned(make_plan(checkpoint, replace(target, options=options)), wishes.goal)
            yield from (_sized(variant, wishes) for variant in _cache_types(plan, wishes))
