"""Tells AutoDeploy how to give our ops their state. It covers three generations of that interface."""

import functools
from typing import Any

import torch
from tensorrt_llm._torch.auto_deploy.custom_ops import attention_interface
from torch.fx import Node

from . import cached_ops, ops  # noqa: F401  (importing them defines the ops)

_OPS = torch.ops.trtllm_qwen35


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, sequences: Any) -> torch.Tensor:
    slots = getattr(sequences, "max_state_slots", sequences.max_batch_size + 1)
    return torch.zeros(slots, *shape, dtype=dtype, device=sequences.device)


def _per_slot(*shape: int, dtype: torch.dtype) -> Any:
    if not hasattr(attention_interface, "StateResourceHandler"):
        return functools.partial(_zeros, shape, dtype)

    class ZeroedState(attention_interface.StateResourceHandler):
        def allocate(self, *args: Any, **kwargs: Any) -> torch.Tensor:
            """Zeroes the state: a NaN in unwritten memory would survive our reset, a multiply by zero."""
            return super().allocate(*args, **kwargs).zero_()

    return ZeroedState(*shape, dtype=dtype)


def _example(node: Node, index: int) -> torch.Tensor:
    return node.all_input_nodes[index].meta["val"]


class _Descriptor(attention_interface.AttentionDescriptor):
    """Describes a stateful op. No state may have `cache` in its name, or the host would page or resize it."""

    name: str
    tensors: int

    @classmethod
    def is_paged(cls) -> bool:
        return True  # This only says that the op can run beside paged attention.

    @classmethod
    def get_attention_layout(cls) -> str:
        return "bsnd"

    @classmethod
    def get_num_qkv_args(cls) -> int:
        return cls.tensors

    @classmethod
    def get_source_attention_op(cls) -> Any:
        return getattr(_OPS, cls.name)

    @classmethod
    def get_cached_attention_op(cls) -> Any:
        return getattr(_OPS, f"cached_{cls.name}").default

    @classmethod
    def get_prepare_metadata_op(cls) -> tuple[Any, int]:
        return _OPS.describe_batch.default, 3

    @classmethod
    def get_standard_metadata_args(cls) -> list[str]:
        return ["cu_seqlen", "slot_idx", "use_initial_states"]

    @classmethod
    def get_global_buffer_initializers(cls, node: Node) -> dict[str, Any]:
        return {}

    @classmethod
    def get_constants(cls, node: Node) -> list[Any]:
        return []


class Convolution(_Descriptor):
    name, tensors = "convolution", 2

    @classmethod
    def get_cache_initializers(cls, node: Node, cache_config: Any) -> dict[str, Any]:
        weight = _example(node, 1)
        return {"qwen35_history": _per_slot(weight.shape[0], weight.shape[2] - 1, dtype=weight.dtype)}


class DeltaRule(_Descriptor):
    name, tensors = "delta_rule", 7

    @classmethod
    def get_cache_initializers(cls, node: Node, cache_config: Any) -> dict[str, Any]:
        keys, values, dtype = _example(node, 1), _example(node, 2), getattr(torch, str(node.args[7]))
        return {"qwen35_state": _per_slot(values.shape[2], keys.shape[3], values.shape[3], dtype=dtype)}
