"""A plan's options as lines of YAML, each with its reason."""

import json

import yaml

from ...changes import Change, as_yaml
from ...findings import size
from ...hosts.options.values import SPECULATION, Backend
from ...planning.plan import Plan
from ..base import Lines, Tuner
from ..requests import Goal
from .drafting import MULTI_TOKEN_SMS
from .request_options import request_options
from .traits import can_chunk, can_reuse, runs_own_model


def _parallelism(plan: Plan, goal: Goal | None) -> Lines:
    options = plan.target.options
    if options.tp_size > 1:
        yield f"tensor_parallel_size: {options.tp_size}", "GPUs that share the weights"
    if options.pp_size > 1:
        yield f"pipeline_parallel_size: {options.pp_size}", "the heads can't be divided among all the GPUs"
    if options.ep_size > 1:
        why = "larger products" if goal is Goal.THROUGHPUT else "whole quantization blocks"
        yield f"moe_expert_parallel_size: {options.ep_size}", f"whole experts on each GPU give {why}"
    if options.attention_dp:
        yield "enable_attention_dp: true", "each GPU has its own requests, and the sizes below are for each"


def _sizes(plan: Plan, goal: Goal | None, servable_context: int) -> Lines:
    target, options, needs = plan.target, plan.target.options, plan.memory
    users = "; few users, so that each is fast" if goal is Goal.LATENCY else ""
    state = f"each reserves {size(needs.state_per_sequence)} of state{users}"
    yield f"max_batch_size: {options.max_batch_size}", state
    kind = "FP8" if plan.fp8_kv_cache else plan.dtype
    cache = f"each token takes {size(needs.kv_per_token)} of {kind} KV cache"
    if options.max_seq_len == servable_context:
        cache += "; RoPE serves no more"
    yield f"max_seq_len: {options.max_seq_len}", cache
    if options.chunked_prefill:
        yield f"max_num_tokens: {options.max_num_tokens}", "in one step; more would delay running replies"
        yield "enable_chunked_prefill: true", "or prompts longer than max_num_tokens are rejected"
        return
    yield f"max_num_tokens: {options.max_num_tokens}", "a prompt must fit in one step"
    if not can_chunk(target):
        yield "enable_chunked_prefill: false", "this release may lose the recurrent state between chunks"


def _kernels(plan: Plan, goal: Goal | None, marlin_settings: list[Change]) -> Lines:
    options, moe = plan.target.options, []
    for change in marlin_settings:
        if change.options[0][0] == ("moe_config", "backend"):
            moe.append(("  backend: MARLIN", "the only kernel for NVFP4 on this GPU"))
        else:
            yield change.text, "the only kernel for NVFP4 on this GPU"
    if options.moe_backend != "CUTLASS":
        moe.append((f"  backend: {options.moe_backend}", "NVIDIA's choice for NVFP4 on this GPU"))
    tunable = plan.target.backend is Backend.PYTORCH
    if goal is Goal.THROUGHPUT and tunable and plan.checkpoint.config.num_experts:
        tokens = options.max_num_tokens * (options.tp_size if options.attention_dp else 1)
        moe.append((f"  max_num_tokens: {tokens}", "the experts take a whole step at once"))
    if moe:
        yield from [("moe_config:", ""), *moe]
    if goal and tunable:
        yield "cuda_graph_config:", ""
        yield f"  max_batch_size: {options.max_batch_size}", "so that a full batch runs as a graph too"
        why = (
            "sizes between two graphs run as one" if options.graph_padding else "it would corrupt state here"
        )
        yield f"  enable_padding: {json.dumps(options.graph_padding)}", why
    if goal is Goal.THROUGHPUT and tunable:
        yield "stream_interval: 10", "tokens a streamed event, which spares the CPU"


def _why_no_reuse(plan: Plan) -> str:
    if not can_reuse(plan.target):
        return "this host keeps no recurrent state for cached blocks"
    if plan.target.options.pp_size > 1:
        return "it does not work with pipeline stages"
    return "its snapshots of the state would take too much memory"


def _caches(plan: Plan) -> Lines:
    target, options = plan.target, plan.target.options
    yield "kv_cache_config:", ""
    why = "the rest is for activations"
    if target.gpu and target.gpu.shares_memory:
        why = f"leaves {size(target.gpu.system_bytes)} to the system, which shares this memory"
    yield f"  free_gpu_memory_fraction: {options.memory_fraction}", why
    if options.kv_dtype == "fp8":
        yield "  dtype: fp8", "twice the tokens, for a little accuracy"
    why = "a 16-bit state takes half, and drifts in long replies"
    yield f"  mamba_ssm_cache_dtype: {plan.state.dtype}", why
    if not plan.reuses_prefixes:
        yield "  enable_block_reuse: false", _why_no_reuse(plan)
        return
    yield "  enable_block_reuse: true", "a conversation's next turn reads only what is new"
    why = "more snapshots would take more memory than keys and values do"
    if target.host.snapshot_policy:
        yield "  mamba_state_config:", ""
        yield f"    periodic_snapshot_interval: {options.snapshot_interval}", why
    elif runs_own_model(target):
        yield f"  mamba_state_cache_interval: {options.snapshot_interval}", why


def _request_options(plan: Plan, *section: str) -> Lines:
    for key, value, reason in request_options(plan.target):
        if key[:-1] == section:
            yield f"{key[-1]}: {as_yaml(value)}", reason


def _speculation(plan: Plan) -> Lines:
    options = plan.target.options
    if options.speculation:
        yield "speculative_config:", "its buffers are counted in the state above"
        why = "the same replies in fewer steps"
        if plan.target.gpu and plan.target.gpu.sm not in MULTI_TOKEN_SMS:
            why += "; on a long context the host's attention may make them slower, so measure"
        yield f"  decoding_type: {options.speculation}", why
        if options.draft_model:
            line = yaml.safe_dump({"speculative_model_dir": options.draft_model}, width=1 << 20).strip()
            yield f"  {line}", "it must have been trained for this model"
        key = "max_draft_len" if options.draft_model else plan.target.host.mtp_length_key
        yield f"  {key}: {options.draft_tokens}", "draft tokens a step"
        yield from ((f"  {line}", why) for line, why in _request_options(plan, SPECULATION))


def host_lines(plan: Plan, tuner: Tuner, kernel_settings: list[Change]) -> Lines:
    goal = tuner.request.goal
    yield from (*_parallelism(plan, goal), *_sizes(plan, goal, tuner.servable_context(plan.checkpoint)))
    yield from (*_kernels(plan, goal, kernel_settings), *_request_options(plan))
    yield from (*_caches(plan), *_speculation(plan))
