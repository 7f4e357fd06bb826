"""The host's MoE block around Humming's experts."""

from typing import Any

import torch
from tensorrt_llm._torch.models.modeling_qwen3_next import Qwen3NextSparseMoeBlock
from tensorrt_llm._torch.modules.multi_stream_utils import maybe_execute_in_parallel
from torch import Tensor

from ....layers.fused import experts as kernels


class PackedMoeBlock(Qwen3NextSparseMoeBlock):
    is_fused = False

    def __init__(self, model_config: Any, aux_stream: Any, layer_idx: int) -> None:
        super().__init__(model_config, aux_stream, layer_idx=layer_idx)
        self._beside = torch.cuda.Event(), torch.cuda.Event(), aux_stream

    def _routed(self, x: Tensor, router_logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        layer = self.experts
        routing = kernels.route(x, router_logits, self.top_k, layer.shard.first, layer.count)
        activations = kernels.swiglu(layer.humming.gate_up.grouped(routing.inputs, routing.offsets))
        return layer.humming.down.grouped(activations, routing.offsets), routing.rows, routing.shares

    def fused(self, x: Tensor) -> Tensor:
        """Returns this rank's part of the block's output."""
        routed, shared = maybe_execute_in_parallel(
            lambda: self._routed(x, self.gate(x)),
            lambda: (self.shared_expert(x), self.shared_expert_gate(x)),
            *self._beside,
        )
        return kernels.combine(*routed, *shared)

    def forward(
        self, hidden_states: Tensor, attn_metadata: Any, all_reduce_params: Any = None, **kwargs: Any
    ) -> Tensor:
        if not self.is_fused or len(hidden_states) > kernels.MOST_TOKENS:
            return super().forward(
                hidden_states, attn_metadata, all_reduce_params=all_reduce_params, **kwargs
            )
        outputs = self.fused(hidden_states)
        if self.mapping.tp_size > 1:
            return self.allreduce(outputs, all_reduce_params=all_reduce_params)
        return outputs
