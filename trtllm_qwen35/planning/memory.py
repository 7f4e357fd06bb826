"""What a plan takes of one GPU's memory."""

import math
from dataclasses import dataclass

from ..checkpoint.config import FULL_ATTENTION, LINEAR_ATTENTION
from ..checkpoint.layout import EMBEDDING
from ..hosts.options.values import DTYPE_BYTES, Backend
from .plan import Plan
from .speculation import draft_kv_heads, eagle3_bytes, replay_bytes
from .units import Unit

# An estimate of the CUDA context, kernel workspaces, graphs and activations. Not measured on a GPU.
RESERVE_BYTES = 3 << 29
LARGEST_DEFAULT_BATCH = 256
SHORT_CONTEXT = 2048
# A step that has prompts and decodes sends every sequence through the chunk kernel, which holds about
# this many bytes for each value of one layer's state. Read from the host's source.
_MIXED_STEP_BYTES = 8
NATIVE_DRAFTS = ("MTP", "DFlash", "Eagle", "Eagle3")
"""Each `decoding_type` after whose rejected drafts a native host restores the recurrent state."""
# Replay keeps two histories of this many tokens, and takes steps of up to half as many.
_REPLAY_HISTORY, _LONGEST_REPLAY_STEP = 16, 8


@dataclass(frozen=True)
class Memory:
    weights: int
    state_per_sequence: int
    """The host allocates this for `max_batch_size` sequences at start-up, used or not."""
    workspace_per_sequence: int
    """Needed during a mixed step. The host doesn't see it when it sizes the KV cache."""
    kv_per_token: int
    free: int | None
    """What is left for state, workspace and KV cache; None with no GPU."""
    image_workspace: int = 0
    """The vision tower's activations for the largest image. The host doesn't see these either."""

    @property
    def per_sequence(self) -> int:
        return self.state_per_sequence + self.workspace_per_sequence

    def default_batch_size(self, max_num_tokens: int) -> int:
        """The largest power of two whose state leaves two thirds of the free memory to the KV cache."""
        limit = min(LARGEST_DEFAULT_BATCH, max_num_tokens)
        if self.free is not None and self.state_per_sequence:
            limit = min(limit, self.free // 3 // self.state_per_sequence)
        return 1 << max(limit, 1).bit_length() - 1

    def largest_fraction(self, batch_size: int) -> float:
        """The `free_gpu_memory_fraction` that leaves room for workspaces, rounded down to hundredths."""
        if self.free is None:
            return 1.0
        after_state = self.free - batch_size * self.state_per_sequence
        after_workspace = self.free - batch_size * self.per_sequence
        # Few images are as large as they may be, so they never take more than the KV cache does.
        after_workspace -= min(self.image_workspace, after_workspace // 2)
        return math.floor(100 * after_workspace / after_state) / 100 if after_workspace > 0 else 0.0

    def longest_context(self, batch_size: int, fraction: float) -> int | None:
        """How many tokens the KV cache holds, for one sequence or for all together."""
        if self.free is None:
            return None
        after_state = max(self.free - batch_size * self.state_per_sequence, 0)
        return int(after_state * min(fraction, self.largest_fraction(batch_size))) // max(
            self.kv_per_token, 1
        )

    def largest_batch(self) -> int | None:
        """With a KV cache of `SHORT_CONTEXT` tokens left."""
        if self.free is None:
            return None
        return max((self.free - SHORT_CONTEXT * self.kv_per_token) // max(self.per_sequence, 1), 0)


def unit_bytes(unit: Unit, dtype: str) -> int:
    """On one rank, without scalar scales."""
    output_factors = 4 * unit.matrices[0][0] if unit.output_factors else 0
    return unit.kernel.nbytes(unit, dtype) + output_factors


def _plain_bytes(name: str, shape: tuple[int, ...], plan: Plan) -> int:
    if not plan.target.on_host:
        return math.prod(shape) * DTYPE_BYTES[plan.dtype]
    per_head = name.endswith(("A_log", "dt_bias"))  # the host keeps these in float32
    divided = per_head or name == EMBEDDING or "conv1d" in name
    rows = -(-shape[0] // plan.target.options.head_ranks) if divided else shape[0]
    return rows * math.prod(shape[1:]) * (4 if per_head else DTYPE_BYTES[plan.dtype])


def text_model_bytes(plan: Plan) -> dict[str, int]:
    """By the name of each unit and plain tensor: on one rank, or on all of the embedded engine's GPUs."""
    sizes = {unit.name: unit_bytes(unit, plan.dtype) for unit in plan.units}
    return sizes | {name: _plain_bytes(name, t.shape, plan) for name, t in plan.plain_tensors.items()}


def _extra_weights(plan: Plan) -> int:
    tower, head, total = plan.checkpoint.vision, plan.checkpoint.mtp, eagle3_bytes(plan)
    if tower and plan.loads_vision:
        total += tower.num_parameters * DTYPE_BYTES[plan.dtype]
    if head and plan.loads_mtp and plan.target.native:  # elsewhere it is among the units
        total += head.nbytes // plan.target.options.tp_size
    return total


def _image_workspace(plan: Plan) -> int:
    if not plan.checkpoint.vision or not plan.loads_vision or plan.target.native:
        return 0
    return plan.checkpoint.vision.config.activation_values * DTYPE_BYTES[plan.dtype]


def _rollback_bytes(plan: Plan, convolution: int, recurrent: int) -> int:
    """What one layer of a native host holds for each sequence, to undo rejected drafts."""
    config, options = plan.checkpoint.config, plan.target.options
    step = options.draft_tokens + 1  # with the bonus token
    if (
        not plan.target.host.state_replay
        or step > _LONGEST_REPLAY_STEP
        or plan.state_dtype not in DTYPE_BYTES
    ):
        return step * (convolution + recurrent)
    # A token's keys and values, and two float32 gates for each head.
    token = (config.key_dim + config.value_dim) * DTYPE_BYTES[plan.dtype] + 8 * config.linear_num_value_heads
    return step * convolution + 2 * _REPLAY_HISTORY * token // options.head_ranks


def estimate_memory(plan: Plan) -> Memory:
    config, options, gpu = plan.checkpoint.config, plan.target.options, plan.target.gpu
    item = DTYPE_BYTES[plan.dtype]
    state_values = config.value_dim * config.linear_key_head_dim // options.head_ranks
    convolution = config.conv_dim * (config.linear_conv_kernel_dim - 1) * item // options.head_ranks
    recurrent = state_values * DTYPE_BYTES.get(plan.state_dtype, 1)
    layer = convolution + recurrent
    if plan.target.native and options.speculation in NATIVE_DRAFTS:
        layer += _rollback_bytes(plan, convolution, recurrent)
    state = config.layer_types.count(LINEAR_ATTENTION) * layer + replay_bytes(plan)
    workspace = _MIXED_STEP_BYTES * state_values if plan.target.backend is Backend.PYTORCH else 0
    kv_heads = [config.num_key_value_heads] * config.layer_types.count(FULL_ATTENTION) + draft_kv_heads(plan)
    kv_width = sum(math.ceil(heads / options.head_ranks) for heads in kv_heads) * config.head_dim
    kv = 2 * kv_width * (1 if plan.fp8_kv_cache else item)
    # A pipeline stage has a share of the layers, but the state of every stage's batch.
    stages = options.pp_size if plan.target.on_host else options.tp_size
    weights = sum(text_model_bytes(plan).values()) // stages + _extra_weights(plan)
    free = gpu.memory_bytes - RESERVE_BYTES - weights if gpu else None
    return Memory(weights, state, workspace, kv // options.pp_size, free, _image_workspace(plan))


def batch_size(plan: Plan, needs: Memory) -> int:
    options = plan.target.options
    return options.max_batch_size or needs.default_batch_size(options.max_num_tokens)
