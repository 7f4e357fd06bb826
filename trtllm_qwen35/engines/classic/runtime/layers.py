"""The host's Qwen3-Next blocks, where Qwen3.5 differs from them or meets one of their faults."""

from typing import Any

import torch
from tensorrt_llm._torch.models.modeling_qwen3_next import (
    Qwen3NextAttention,
    Qwen3NextGatedDeltaNet,
    Qwen3NextLinearDecoderLayer,
)
from tensorrt_llm._torch.modules.decoder_layer import DecoderLayer
from tensorrt_llm._torch.modules.gated_mlp import GatedMLP
from tensorrt_llm._torch.modules.multi_stream_utils import maybe_execute_in_parallel

from ....layers.fused import attention as attention_kernels
from ....layers.fused import delta_rule as delta_kernels
from ....layers.fused.delta_rule import DeltaWeights, Updates
from ....planning.state import StateSpec
from .speculation.metadata import WithDrafts
from .state import Pools, RecurrentState


class DenseMlp(GatedMLP):
    """The host's MLP, built and called as the decoder layers build and call their MoE block."""

    def __init__(self, model_config: Any, aux_stream: Any, layer_idx: int | None = None) -> None:
        config = model_config.pretrained_config
        super().__init__(
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            bias=False,
            dtype=config.dtype,
            config=model_config,
            layer_idx=layer_idx,
        )

    def forward(
        self, hidden_states: torch.Tensor, attn_metadata: Any, all_reduce_params: Any = None, **_: Any
    ) -> torch.Tensor:
        return super().forward(hidden_states, final_all_reduce_params=all_reduce_params)


class LinearAttentionLayer(Qwen3NextLinearDecoderLayer):
    # Host fault, in 1.2.0rc1: without this, every pipeline stage runs every linear-attention layer.
    skip_forward = DecoderLayer.skip_forward


class Attention(Qwen3NextAttention):
    """Gated attention. Once it is fused, the host treats it as ungated, and our overrides apply the gate."""

    is_fused = False

    def fuse(self) -> None:
        self.is_fused, self.attn_output_gate = True, False

    def prepared(self, projected: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
        rope, norm = self.rotary_emb, self.q_norm
        weights = attention_kernels.AttentionWeights(
            norm.weight,
            self.k_norm.weight,
            norm.variance_epsilon,
            rope.rotary_cos_sin,
            getattr(rope, "axes", None),
        )
        positions = position_ids.view(-1, len(projected))
        return attention_kernels.prepare_attention(projected, positions, self.num_heads, weights)

    def apply_rope(self, q: torch.Tensor, k: Any, v: Any, position_ids: torch.Tensor) -> Any:
        if not self.is_fused:
            return super().apply_rope(q, k, v, position_ids)
        self._projected = q  # It is the whole projection, with the gates.
        return self.prepared(q, position_ids), None, None

    def forward_impl(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        attended = super().forward_impl(*args, **kwargs)
        if not self.is_fused:
            return attended
        projected = self._projected
        del self._projected
        return attention_kernels.gate_attention(attended, projected, self.num_heads)

    def create_weights(self) -> None:
        super().create_weights()
        # Host fault: for a quantized o_proj and an FP8 KV cache it has the attention kernel scale
        # and quantize its output, which then can't be multiplied by the output gate. These flags
        # withhold the scales. The output's type follows the model's quant config, which for this
        # reason too names no algorithm.
        self.has_quant_scale = False
        self.support_nvfp4_output = False

    def forward(self, *args: Any, attn_metadata: Any, **kwargs: Any) -> torch.Tensor:
        if isinstance(attn_metadata, WithDrafts):
            attn_metadata = attn_metadata.for_attention
        return super().forward(*args, attn_metadata=attn_metadata, **kwargs)


def _prompts_only(step: dict[str, Any]) -> dict[str, Any]:
    """Returns the keywords of the host's `forward_extend` for the same step without its decodes."""
    prompts, tokens = step["num_prefill"], step["num_prefill_tokens"]
    lengths = dict.fromkeys(("mixed_qkv", "a", "b", "z"), tokens)
    lengths |= {"cache_indices": prompts, "query_start_loc": prompts + 1, "query_start_loc_long": prompts + 1}
    cut = {name: step[name][:length] for name, length in lengths.items() if name in step}
    return step | cut | {"batch_size": prompts, "num_decode": 0, "num_decode_tokens": 0}


class GatedDeltaNet(Qwen3NextGatedDeltaNet):
    state: RecurrentState
    """This is set along with the cache."""
    _earlier_chunks: torch.Tensor | None = None
    _has_drafts = is_fused = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._beside = torch.cuda.Event(), torch.cuda.Event(), getattr(self, "aux_stream", None)

    def mixed(
        self,
        spec: StateSpec,
        qkvz: torch.Tensor,
        ba: torch.Tensor,
        pools: Pools,
        slots: torch.Tensor,
        updates: Updates | None,
    ) -> torch.Tensor:
        """Returns `out_proj`'s input for a step of decodes, in two launches."""
        weights = DeltaWeights(
            self.conv1d.weight, self.A_log, self.dt_bias, self.norm.weight, self.layer_norm_epsilon
        )
        convolved = delta_kernels.convolve(spec, qkvz, weights.conv, pools[0], slots, updates)
        return delta_kernels.delta_rule(spec, convolved, qkvz, ba, weights, pools[1], slots, updates)

    def _decode(
        self, x: torch.Tensor, slots: torch.Tensor, all_reduce_params: Any = None, **_: Any
    ) -> torch.Tensor:
        state = self.state
        qkvz, ba = maybe_execute_in_parallel(
            lambda: self.in_proj_qkvz(x), lambda: self.in_proj_ba(x), *self._beside
        )
        updates = state.updates_of(self) if self._has_drafts else None
        outputs = self.mixed(state.spec, qkvz, ba, state.of_layer(self), slots, updates)
        return self.out_proj(outputs, all_reduce_params=all_reduce_params)

    def forward(
        self, hidden_states: torch.Tensor, attn_metadata: Any, mamba_metadata: Any, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        prompts = attn_metadata.num_contexts
        self._has_drafts = isinstance(attn_metadata, WithDrafts)
        if self.is_fused and not prompts:
            slots = self.state.slots(mamba_metadata)[: len(attn_metadata.seq_lens)]
            return self._decode(hidden_states, slots, *args, **kwargs)
        # Host fault: it zeroes the state of every prompt, also on a later chunk of one.
        # `forward_extend`, which it calls next, puts back what is kept here.
        self._earlier_chunks = self.state.begin_prefill(self, mamba_metadata, prompts) if prompts else None
        return super().forward(hidden_states, attn_metadata, mamba_metadata, *args, **kwargs)

    def forward_extend(
        self, conv_states: torch.Tensor, ssm_states: torch.Tensor, **kwargs: Any
    ) -> torch.Tensor:
        if self._earlier_chunks is not None:
            ssm_states[kwargs["state_indices_p"]] = self._earlier_chunks
            self._earlier_chunks = None
        if not self._has_drafts:
            return super().forward_extend(conv_states, ssm_states, **kwargs)
        prompts = super().forward_extend(conv_states, ssm_states, **_prompts_only(kwargs))
        return torch.cat((prompts, self._verify(kwargs)), dim=1)

    def forward_decode(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self._verify(kwargs) if self._has_drafts else super().forward_decode(*args, **kwargs)

    def _verify(self, step: dict[str, Any]) -> torch.Tensor:
        mixed_qkv, a, b = (step[name][step["num_prefill_tokens"] :] for name in ("mixed_qkv", "a", "b"))
        return self.state.verify(self, mixed_qkv, a, b, step["state_indices_d"])

    def fix_query_key_value_ordering(
        self, mixed_qkvz: torch.Tensor, mixed_ba: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        """Splits the projections where the host's fused kernel can't, as with 3 value heads per key head.

        Host faults: later releases `view` strided slices, which raises. And with one key head per rank,
        1.2.0rc1 passes a strided `a` to its gating kernel, which reads it as contiguous.
        """
        by_key_head = (self.num_k_heads // self.attn_tp_size, -1)
        values = self.value_dim // self.num_k_heads
        sizes = (self.head_k_dim, self.head_k_dim, values, values)
        query, key, value, z = mixed_qkvz.unflatten(1, by_key_head).split(sizes, dim=2)
        b, a = (half.contiguous().flatten(1) for half in mixed_ba.unflatten(1, by_key_head).chunk(2, dim=2))
        by_value_head = (len(mixed_qkvz), -1, self.head_v_dim)
        return query, key, value.reshape(by_value_head), z.contiguous().view(by_value_head), b, a
