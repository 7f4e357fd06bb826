"""What planning knows of AutoDeploy: with our model, or with a later host's own MoE model."""

import functools
from dataclasses import replace

from ...checkpoint import Checkpoint
from ...hosts.options.reader import COUNT_OR_0, KV_DTYPES, OptionReader, read_common_options
from ...hosts.options.values import DTYPE_BYTES, Options
from ...planning.footprint import basic_memory
from ...planning.memory import Memory
from ...planning.plan import Check, Plan
from ...planning.target import Target
from ..trtllm.checks import hardware
from ..trtllm.engine import HOST_CHECKS, OUR_MODEL_CHECKS, TrtllmEngine, step_bytes
from . import checks as own_checks

_ATTENTION = ("flashinfer", "triton", "torch", "trtllm")


class AutoDeployEngine(TrtllmEngine):
    checks: tuple[Check, ...] = (
        *OUR_MODEL_CHECKS,
        Check(own_checks.options),
        Check(own_checks.no_prefix_reuse),
    )

    def read_options(self, read: OptionReader) -> Options:
        world_size = read.typed(COUNT_OR_0, "world_size") or 1
        options = read_common_options(read, attention=_ATTENTION, world_size=world_size)
        if options.kv_dtype == "auto":
            return replace(options, kv_dtype=read.choice(KV_DTYPES, "kv_cache_dtype") or "auto")
        return options

    def resolve(self, plan: Plan) -> Target:
        host, options = plan.target.host, plan.target.options
        state_dtype = "float32" if host.autodeploy_float32_state else options.state_dtype
        chunked_prefill = options.chunked_prefill and host.autodeploy_chunked_prefill
        return plan.target.with_options(state_dtype=state_dtype, chunked_prefill=chunked_prefill)

    def reuses_prefixes(self, plan: Plan) -> bool:
        return False

    def why_no_images(self, checkpoint: Checkpoint, target: Target) -> str | None:
        if checkpoint.has_vision:
            return "AutoDeploy serves text only; use --backend pytorch with TRTLLM_QWEN35_VISION=1"
        return super().why_no_images(checkpoint, target)

    def memory(self, plan: Plan) -> Memory:
        """The graph computes logits for every token of a step, and only then picks the rows that it needs."""
        logits = plan.target.options.max_num_tokens * plan.checkpoint.config.vocab_size
        return replace(basic_memory(plan), step=max(step_bytes(plan), logits * DTYPE_BYTES[plan.dtype]))


class NativeAutoDeployEngine(AutoDeployEngine):
    whose_model = "its own"
    checks = (
        *HOST_CHECKS,
        Check(functools.partial(hardware.formats, ours=False), at_load=False),
        Check(own_checks.native_model, at_load=False),
    )
