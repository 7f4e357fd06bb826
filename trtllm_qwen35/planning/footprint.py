"""The part of a plan's memory that every engine has: the weights, the state and the KV cache."""

import math
from collections.abc import Sequence

from ..checkpoint.config import FULL_ATTENTION
from ..checkpoint.layout import EMBEDDING
from ..hosts.options.values import DTYPE_BYTES
from .memory import Memory
from .modules import ModuleSpec
from .plan import Plan


def _plain_bytes(name: str, shape: tuple[int, ...], plan: Plan) -> int:
    if not plan.engine.tensor_parallel:
        return math.prod(shape) * DTYPE_BYTES[plan.dtype]
    per_head = name.endswith(("A_log", "dt_bias"))  # The host keeps these in float32.
    divided = per_head or name == EMBEDDING or "conv1d" in name
    rows = -(-shape[0] // plan.target.options.head_ranks) if divided else shape[0]
    return rows * math.prod(shape[1:]) * (4 if per_head else DTYPE_BYTES[plan.dtype])


def _module_bytes(module: ModuleSpec) -> int:
    return module.kernel.nbytes + (4 * module.matrices[0][0] if module.output_factors else 0)


def text_model_bytes(plan: Plan) -> dict[str, int]:
    """Returns the size of each module and plain tensor on one rank, by its name."""
    sizes = {module.name: _module_bytes(module) for module in plan.modules}
    return sizes | {name: _plain_bytes(name, t.shape, plan) for name, t in plan.plain_tensors.items()}


def basic_memory(plan: Plan, draft_kv_heads: Sequence[int] = ()) -> Memory:
    config, options, gpu = plan.checkpoint.config, plan.target.options, plan.target.gpu
    item, tower = DTYPE_BYTES[plan.dtype], plan.checkpoint.vision
    kv_heads = [config.num_key_value_heads] * config.layer_types.count(FULL_ATTENTION) + [*draft_kv_heads]
    kv_width = sum(math.ceil(heads / options.head_ranks) for heads in kv_heads) * config.head_dim
    kv = 2 * kv_width * (1 if plan.fp8_kv_cache else item) // options.pp_size
    # A pipeline stage has a share of the layers, but the state of every stage's batch.
    stages = options.pp_size if plan.engine.tensor_parallel else options.tp_size
    weights, activations = sum(text_model_bytes(plan).values()) // stages, 0
    if tower and plan.loads_vision:
        weights, activations = weights + tower.num_parameters * item, tower.config.activation_values * item
    return Memory(
        weights,
        plan.state.nbytes,
        kv,
        gpu.memory_bytes if gpu else None,
        image_workspace=activations,
        shares_memory=bool(gpu and gpu.shares_memory),
    )
