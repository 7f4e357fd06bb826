"""The plans to try for a recipe, the best first, each sized to its GPU."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ...changes import Change
from ...checkpoint import Checkpoint
from ...checkpoint.chat_template import ChatStyle
from ...formats import NVFP4
from ...hosts.options.values import DEFAULT_SNAPSHOT_INTERVAL, Backend, Options
from ...planning.memory import Memory
from ...planning.plan import Plan
from ...planning.planner import plan_on
from ...planning.target import Target
from ..base import Lines, Tuner
from ..requests import Goal, Parsers, RecipeRequest
from .kv_cache import why_no_fp8
from .options_file import host_lines
from .parsers import choose_parsers
from .traits import can_chunk, can_reuse, runs_own_model

DRAFT_TOKENS = 3
_WITHOUT_A_GPU = (16, 32768)  # batch size and context
_LARGEST_STEP, _SMALL_STEP = 8192, 2048
_FEW_USERS, _AGENTS_CONTEXT = 8, 65536
_GPU_COUNTS = (1, 2, 4, 8, 16, 32)
_DATA_CENTRE_BLACKWELL = (100, 103)


def _fraction(plan: Plan, needs: Memory, batch: int) -> float:
    gpu, fraction = plan.target.gpu, min(plan.target.options.memory_fraction, needs.largest_fraction(batch))
    if gpu and gpu.shares_memory and needs.free is not None:
        room = needs.free - batch * needs.per_sequence - gpu.system_bytes
        after_state = max(needs.free - batch * needs.state_per_sequence, 1)
        fraction = min(fraction, max(math.floor(100 * room / after_state), 0) / 100)
    return fraction


def _sized(plan: Plan, tuner: Tuner) -> Plan:
    """Lowers the batch size until the goal's context fits, and then takes the longest context that does."""
    options, needs, request = plan.target.options, plan.memory, tuner.request
    goal = tuner.context_goal(plan.checkpoint)
    batch, tokens = _WITHOUT_A_GPU[0], request.context or _WITHOUT_A_GPU[1]
    if needs.free is not None:
        batch = needs.default_batch_size(options.max_num_tokens // (options.draft_tokens + 1))
    if request.goal is Goal.LATENCY:
        batch = min(batch, _FEW_USERS)
        goal = request.context or min(_AGENTS_CONTEXT, tuner.servable_context(plan.checkpoint))
    while needs.free is not None:
        tokens = needs.longest_context(batch, _fraction(plan, needs, batch)) or 0
        if tokens >= goal or batch == 1:
            break
        batch //= 2
    length = min(1 << max(tokens, 1).bit_length() - 1, tuner.servable_context(plan.checkpoint))
    length = min(request.context, max(tokens, 1)) if request.context else length
    fraction = _fraction(plan, needs, batch) or options.memory_fraction
    plan = plan.with_options(max_batch_size=batch, max_seq_len=length, memory_fraction=fraction)
    if options.chunked_prefill:
        return plan
    length = length if request.context else min(length, _LARGEST_STEP)  # A prompt must fit in one step.
    tokens = max(length, batch * (options.draft_tokens + 1))
    if tokens <= options.max_num_tokens:
        return plan.with_options(max_seq_len=length, max_num_tokens=tokens)
    return _sized(plan.with_options(max_num_tokens=tokens), tuner)  # The larger step leaves less memory.


def _divisions(checkpoint: Checkpoint, target: Target, gpus: int, goal: Goal | None) -> Iterator[Options]:
    experts, width = checkpoint.config.num_experts, checkpoint.config.moe_intermediate_size
    whole_experts = gpus > 1 and experts > 0 and experts % gpus == 0
    if whole_experts and goal is Goal.THROUGHPUT and runs_own_model(target):
        yield Options(tp_size=gpus, ep_size=gpus, attention_dp=True)
    if whole_experts and (goal is Goal.THROUGHPUT or width % (128 * gpus)):
        yield Options(tp_size=gpus, ep_size=gpus)
    yield Options(tp_size=gpus)
    for stages in range(2, gpus + 1):
        if gpus % stages == 0:
            yield Options(tp_size=gpus // stages, pp_size=stages)


def _drafting(
    checkpoint: Checkpoint, target: Target, options: Options, request: RecipeRequest
) -> Iterator[Options]:
    if request.eagle3:
        kind = "Eagle3" if runs_own_model(target) else "Eagle"
        yield replace(options, speculation=kind, draft_tokens=DRAFT_TOKENS, draft_model=request.eagle3)
    elif request.mtp:
        yield replace(options, speculation="MTP", draft_tokens=request.mtp)
    else:
        if request.goal is Goal.LATENCY and checkpoint.has_mtp and target.backend is Backend.PYTORCH:
            yield replace(options, speculation="MTP", draft_tokens=DRAFT_TOKENS)
        yield options


def _tuned(plan: Plan, goal: Goal | None) -> Plan:
    """Tunes a plan as NVIDIA's own option files for this family do, where the host has what they use."""
    target, options = plan.target, plan.target.options
    if goal is None or target.backend is not Backend.PYTORCH:
        return plan
    plan = plan.with_options(graph_padding=target.host.safe_graph_padding and options.pp_size == 1)
    nvfp4_experts = any(module.is_experts and module.runs_as is NVFP4 for module in plan.modules)
    if runs_own_model(target) and nvfp4_experts and target.gpu and target.gpu.sm in _DATA_CENTRE_BLACKWELL:
        return plan.with_options(moe_backend="CUTEDSL" if options.attention_dp else "TRTLLM")
    return plan


def _with_snapshots(plan: Plan) -> Plan:
    """Spaces a native host's snapshots, which are on the GPU, to take no more memory than keys and values."""
    if not (runs_own_model(plan.target) and plan.reuses_prefixes):
        return plan
    tokens = -(-plan.state.nbytes // plan.with_options(block_reuse=False).memory.kv_per_token)
    return plan.with_options(snapshot_interval=max(1 << (tokens - 1).bit_length(), DEFAULT_SNAPSHOT_INTERVAL))


def _cache_types(plan: Plan, request: RecipeRequest) -> Iterator[Plan]:
    """Yields the KV cache types to try. FP8 costs accuracy, so only the throughput goal tries it first.

    A checkpoint that asks for an FP8 cache keeps it.
    """
    halved = plan.with_options(kv_dtype="fp8")
    if plan.fp8_kv_cache or not halved.fp8_kv_cache or why_no_fp8(halved) or plan.target.gpu is None:
        yield plan
    else:
        yield from (halved, plan) if request.goal is Goal.THROUGHPUT else (plan, halved)


class HostTuner(Tuner):
    def gpu_counts(self) -> tuple[int, ...]:
        several = self.target.gpu and self.target.backend is Backend.PYTORCH and not self.request.gpus
        return _GPU_COUNTS if several else super().gpu_counts()

    def parsers(self, style: ChatStyle) -> Parsers:
        return choose_parsers(style, self.target.host)

    def kernel_settings(self, plan: Plan) -> list[Change]:
        return []

    def lines(self, plan: Plan) -> Lines:
        return host_lines(plan, self, self.kernel_settings(plan))

    def candidates(self, checkpoint: Checkpoint, gpus: int) -> Iterator[Plan]:
        target, request = self.target, self.request
        small = target.gpu is None or target.gpu.memory_bytes < 40 << 30
        for division in _divisions(checkpoint, target, gpus, request.goal):
            common = replace(
                division,
                max_num_tokens=_SMALL_STEP if small else _LARGEST_STEP,
                chunked_prefill=can_chunk(target),
                block_reuse=can_reuse(target) and division.pp_size == 1,
                memory_fraction=0.8 if target.backend is Backend.AUTODEPLOY else division.memory_fraction,
            )
            for options in _drafting(checkpoint, target, common, request):
                plan = plan_on(self.engine, checkpoint, replace(target, options=options))
                for variant in _cache_types(_tuned(plan, request.goal), request):
                    yield _sized(_with_snapshots(variant), self)
                    if request.context and runs_own_model(target):  # The context matters more than reuse.
                        yield _sized(variant.with_options(block_reuse=False), self)
