"""The base of the engines on TensorRT-LLM, and the checks that they share."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...checkpoint.chat_template import ChatStyle
from ...checks import requests, weights
from ...findings import Finding, note, size
from ...hosts.installed import installed_transformers
from ...hosts.options.values import DTYPE_BYTES, Backend, Key
from ...hosts.source import host_mentions
from ...planning.kernel import Kernel
from ...planning.plan import Check, Plan
from ...planning.target import Target
from ..base import Capacity, Deployment, ServingEngine, Tuner
from ..requests import RecipeRequest, ServingRequest
from .checks import capacity, drafting, hardware, kv_cache, options, parallel, speculation
from .installation import hook_findings, transformers_pair
from .kernels import OUR_KERNELS
from .kv_cache import asks_for_fp8, may_add_chunks, why_no_fp8
from .option_keys import check_keys
from .parsers import check_parsers
from .traits import runs_own_model
from .tuning import HostTuner

HOST_CHECKS = (
    Check(hardware.supported, at_load=False),
    Check(hardware.generation, at_load=False),
)
READ_HOST_CHECKS = (
    *HOST_CHECKS,
    Check(kv_cache.chosen_type),
    Check(parallel.sizes),
    Check(speculation.saving_states),
    Check(capacity.fit),
    Check(capacity.context, at_load=False),
    Check(hardware.byte_order_marks, at_load=False),
    Check(hardware.blocks, at_load=False),
    Check(options.dtype, at_load=False),
    Check(options.graph_padding, at_load=False),
    Check(speculation.absent_mtp, at_load=False),
)
"""These checks apply to every model whose source we have read."""
OUR_MODEL_CHECKS = (
    *READ_HOST_CHECKS,
    Check(weights.dequantized),
    Check(weights.not_loaded),
    Check(hardware.four_bit_activations),
    Check(requests.vision),
    Check(options.geometry),
    Check(kv_cache.unsupported_type, needs_release=True),
    Check(parallel.unsupported, needs_release=True),
    Check(drafting.settings, needs_release=True),
    Check(options.features, needs_release=True),
    Check(options.batch_limit, needs_release=True),
    Check(hardware.formats, at_load=False),
)
PYTORCH_CHECKS = (Check(capacity.headroom, at_load=False), Check(options.long_prompts, at_load=False))
# A step that has prompts and decodes sends every sequence through the chunk kernel, which holds about
# this many bytes for each value of one layer's state. Read from the host's source.
_MIXED_STEP_BYTES = 8


def step_bytes(plan: Plan) -> int:
    """Estimates the activations of `max_num_tokens`: the residual stream's, and those of the widest block."""
    config, options, state = plan.checkpoint.config, plan.target.options, plan.state
    # An MLP holds the outputs of gate and up, and their product. An expert also has its input and output.
    mlp = 3 * max(config.intermediate_size, config.shared_expert_intermediate_size) // options.head_ranks
    mlp += config.num_experts_per_tok * (
        3 * config.moe_intermediate_size // options.expert_tp_size + 2 * config.hidden_size
    )
    # Linear attention copies its inputs about three times, and keeps a state for each chunk of 64 tokens.
    inputs = state.conv_shape[0] + state.value_heads * state.value_dim
    mixer = 3 * inputs + math.prod(state.recurrent_shape) // 64
    return options.max_num_tokens * (4 * config.hidden_size + max(mlp, mixer)) * DTYPE_BYTES[plan.dtype]


def mixed_step_bytes(plan: Plan) -> int:
    return _MIXED_STEP_BYTES * math.prod(plan.state.recurrent_shape)


class TrtllmEngine(ServingEngine):
    launcher = f"{__package__}.launch:serve"
    tensor_parallel = True
    whose_model = "this package's"

    def kernels(self, target: Target) -> Sequence[Kernel]:
        return OUR_KERNELS

    def has_fp8_kv_cache(self, plan: Plan) -> bool:
        return asks_for_fp8(plan.checkpoint, plan.target.options) and not why_no_fp8(plan)

    def describe(self, target: Target) -> str:
        return f"{target.host}, {target.backend.value} backend, {self.whose_model} Qwen3.5"

    def check_request(
        self, request: ServingRequest, target: Target, style: ChatStyle | None
    ) -> Iterator[Finding]:
        file, release = request.file, target.host.release
        yield from file.findings
        yield from check_keys(
            file, target.host, target.backend, host_mentions if release and not request.trtllm else None
        )
        given, written = request.parsers, file.get("reasoning_parser")
        if written and not (given.reasoning and target.host.flags_win):
            given = replace(given, reasoning=str(written))
        yield from check_parsers(style, given, target.host) if style else ()
        if release is None:
            message = "TensorRT-LLM is not installed, so its release was not checked; sizes are as on 1.2.1"
            yield note("not-checked", message, "name one: --trtllm 1.2.1")

    def check_installation(self, request: ServingRequest, target: Target) -> Iterator[Finding]:
        if target.host.release and not request.trtllm:
            yield from transformers_pair(target.host, installed_transformers())
            yield from hook_findings(needed=not runs_own_model(target))

    def safe_flags(self, deployment: Deployment) -> dict[Key, object]:
        plan, key = deployment.plan, ("enable_chunked_prefill",)
        has_flag = plan.target.backend is Backend.PYTORCH and plan.target.host.chunked_prefill_flag
        is_unset = deployment.request.file.get(*key) is None and key not in deployment.request.flags
        return {key: True} if has_flag and is_unset and may_add_chunks(plan) else {}

    def command(self, plan: Plan) -> tuple[str, ...]:
        return ("trtllm-serve",)

    def capacity(self, plan: Plan) -> Capacity:
        found, needs = super().capacity(plan), plan.memory
        batch, largest = found.batch_size, found.largest_batch
        tokens, lines = needs.longest_context(batch, plan.target.options.memory_fraction), {}
        if tokens == 0:
            lines["fits"] = f"a batch of up to {largest}" if largest else "nothing"
        elif tokens:
            lines["state"] = f"{size(batch * needs.state_per_sequence)} for max_batch_size {batch}"
            lines["KV cache"] = f"{size(tokens * needs.kv_per_token)} for {tokens} tokens in all"
            longest = found.longest_context
            lines["fits"] = (
                f"a context of up to {longest} tokens at that batch size; a batch of up to {largest}"
            )
        return found._replace(lines=lines)

    def tuner(self, target: Target, request: RecipeRequest) -> Tuner:
        return HostTuner(self, target, request)
