"""What planning knows of a later host's own Qwen3.5."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...changes import Change
from ...checkpoint import Checkpoint
from ...checkpoint.config import has_mrope, saved_rope, text_section
from ...checkpoint.files import find_folder
from ...hosts.options.reader import OptionReader, read_common_options
from ...hosts.options.values import DEFAULT_SNAPSHOT_INTERVAL, DTYPE_BYTES, Key, Options
from ...planning.footprint import basic_memory
from ...planning.kernel import Kernel
from ...planning.memory import Memory
from ...planning.plan import Check, Plan
from ...planning.target import Target
from ..base import Deployment, ServingEngine, Tuner
from ..requests import RecipeRequest
from ..trtllm.checks import hardware
from ..trtllm.defaults import fitting_batch_size, fitting_memory_fraction
from ..trtllm.drafting import draft_kv_heads
from ..trtllm.engine import PYTORCH_CHECKS, READ_HOST_CHECKS, TrtllmEngine, mixed_step_bytes, step_bytes
from ..trtllm.tuning import HostTuner
from .checks import acceptance, kernels, state
from .kernels import NativeKernel
from .loader import NativeLoader
from .nvfp4 import marlin_settings
from .view import cached_view, needs_view

# The host's replay keeps two histories of this many tokens, and takes steps of up to half as many.
_REPLAY_HISTORY, _LONGEST_REPLAY_STEP = 16, 8


def _snapshot_bytes_per_token(plan: Plan) -> int:
    """The host keeps its periodic snapshots in the KV cache's memory."""
    host, interval = plan.target.host, plan.target.options.snapshot_interval
    if interval is None and host.state_snapshots and not host.snapshot_policy:
        interval = DEFAULT_SNAPSHOT_INTERVAL
    return plan.state.nbytes // interval if plan.reuses_prefixes and interval else 0


def _rollback_bytes(plan: Plan) -> int:
    """Returns what the host holds for each sequence, to undo rejected drafts."""
    options, spec = plan.target.options, plan.state
    step = options.draft_tokens + 1 if options.speculation in state.NATIVE_DRAFTS else 0
    if plan.target.host.state_replay and 0 < step <= _LONGEST_REPLAY_STEP and spec.dtype in DTYPE_BYTES:
        return step * spec.conv_bytes + 2 * _REPLAY_HISTORY * spec.update_bytes
    return step * spec.nbytes


class NativeTuner(HostTuner):
    def servable_context(self, checkpoint: Checkpoint) -> int:
        """The host sizes its RoPE table by `max_position_embeddings`, and drops YaRN beside mRoPE."""
        config = checkpoint.config
        if config.yarn and has_mrope(saved_rope(text_section(checkpoint.raw_config))):
            trained = int(dict(config.yarn)["original_max_position_embeddings"])
            return min(config.max_position_embeddings, trained)
        return config.max_position_embeddings

    def kernel_settings(self, plan: Plan) -> list[Change]:
        return marlin_settings(plan)


class NativeEngine(TrtllmEngine):
    fuses_projections = runs_mtp = True
    whose_model = "its own"
    loader = NativeLoader()
    checks = (
        Check(acceptance.acceptance),
        Check(acceptance.yarn),
        Check(kernels.nvfp4),
        Check(kernels.four_bit_activations),
        Check(kernels.kv_cache),
        Check(state.chunked_prefill),
        Check(state.native_drafting),
        *READ_HOST_CHECKS,
        *PYTORCH_CHECKS,
        Check(functools.partial(hardware.formats, ours=False), at_load=False),
        Check(state.default_batch, at_load=False),
        Check(state.block_reuse, at_load=False),
        Check(state.ignored_request_fields, at_load=False),
    )

    def kernels(self, target: Target) -> Sequence[Kernel]:
        return (NativeKernel(),)

    def read_options(self, read: OptionReader) -> Options:
        return read_common_options(read, keeps_default_batch=True)

    def has_fp8_kv_cache(self, plan: Plan) -> bool:
        """The host takes the user's choice even where it can't work. A view overrides the checkpoint's."""
        return plan.target.options.kv_dtype == "fp8" or super().has_fp8_kv_cache(plan)

    def why_no_images(self, checkpoint: Checkpoint, target: Target) -> str | None:
        loads = checkpoint.has_vision and target.host.vision and target.options.native_vision
        return None if loads else "the host loads no vision tower"

    def memory(self, plan: Plan) -> Memory:
        head = plan.checkpoint.mtp if plan.loads_mtp else None
        basic = basic_memory(plan, draft_kv_heads(plan))
        return replace(
            basic,
            weights=basic.weights + (head.nbytes // plan.target.options.tp_size if head else 0),
            state_per_sequence=basic.state_per_sequence + _rollback_bytes(plan),
            kv_per_token=basic.kv_per_token + _snapshot_bytes_per_token(plan),
            workspace_per_sequence=mixed_step_bytes(plan),
            step=step_bytes(plan),
            image_workspace=0,
        )

    def safe_flags(self, deployment: Deployment) -> dict[Key, object]:
        """Our model gets these defaults as it loads. The host's own needs them as flags."""
        request, plan = deployment.request, deployment.plan
        defaults = (*fitting_batch_size(plan), *fitting_memory_fraction(plan))
        unset = (d for d in defaults if request.file.get(*d.key) is None and d.key not in request.flags)
        return {default.key: default.value for default in unset} | super().safe_flags(deployment)

    def served_source(self, deployment: Deployment) -> str:
        source, revision = str(deployment.request.source), deployment.request.get("revision")
        if not needs_view(deployment.plan):
            return source
        return str(cached_view(find_folder(source, revision and str(revision)), Path(source).resolve().name))

    def command(self, plan: Plan) -> tuple[str, ...]:
        return ServingEngine.command(self, plan) if needs_view(plan) else super().command(plan)

    def tuner(self, target: Target, request: RecipeRequest) -> Tuner:
        return NativeTuner(self, target, request)
