"""Verify and commit: the recurrent state advances over accepted tokens only.

The verify pass reads the stored state and leaves it alone, and keeps what each token would write. Once the
accepted count is known, the commit replays those writes. Shapes are fixed and nothing is read on the CPU,
so both can be part of a CUDA graph.
"""

from collections.abc import Sequence
from typing import Any

import torch
from tensorrt_llm._torch.models.modeling_qwen3_next import fused_gdn_gating
from tensorrt_llm._torch.modules.fla.fused_recurrent import fused_recurrent_gated_delta_rule_update_fwd
from tensorrt_llm._torch.modules.mamba.causal_conv1d import causal_conv1d_update
from torch import Tensor

from .....layers.fused.delta_rule import Updates
from .....planning.state import StateSpec


class Replay:
    """Keeps a verify pass's updates, in buffers with a row for each decoding request, in batch order."""

    def __init__(self, spec: StateSpec, sequences: int, tokens: int, like: Tensor) -> None:
        self.tokens, each = tokens, (spec.layers, sequences, tokens)
        self.inputs = like.new_zeros(*each, spec.conv_shape[0])
        self.keys = like.new_zeros(*each, spec.key_heads, spec.key_dim)
        self.values = like.new_zeros(*each, spec.value_heads, spec.value_dim)
        self.g = like.new_zeros(*each, spec.value_heads, dtype=torch.float32)
        self.beta = torch.zeros_like(self.g)
        self.slots = like.new_zeros(sequences, dtype=torch.int32)
        self._rows = torch.arange(sequences, device=like.device)
        self._starts = torch.arange(sequences + 1, device=like.device) * tokens
        self._offsets = torch.arange(max(tokens, spec.conv_width), device=like.device)

    @property
    def nbytes(self) -> int:
        return sum(kept.nbytes for kept in (self.inputs, self.keys, self.values, self.g, self.beta))

    def updates(self, layers: int | slice) -> Updates:
        """Returns these buffers for the fused kernels, so either form can commit what the other verified."""
        kept = self.inputs, self.keys, self.values, self.g, self.beta
        return Updates._make([*(buffer[layers] for buffer in kept), self.slots])

    def _delta_rule(
        self, index: int, count: int, ssm_states: Tensor, queries: Tensor, **what_to_skip: bool
    ) -> Tensor:
        # The batch is packed into one row, because the kernel is compiled anew for each batch size.
        kept = (self.keys, self.values, self.g, self.beta)
        keys, values, g, beta = (buffer[index, :count].flatten(0, 1)[None] for buffer in kept)
        return fused_recurrent_gated_delta_rule_update_fwd(
            q=queries.view(keys.shape),
            k=keys,
            v=values,
            g=g,
            beta=beta,
            scale=keys.shape[-1] ** -0.5,
            initial_state_source=ssm_states,
            initial_state_indices=self.slots,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=self._starts[: count + 1],
            **what_to_skip,
        )

    def verify(
        self,
        index: int,
        layer: Any,
        conv_states: Tensor,
        ssm_states: Tensor,
        mixed_qkv: Tensor,
        a: Tensor,
        b: Tensor,
        slots: Tensor,
    ) -> Tensor:
        """Returns the layer's outputs, `[1, tokens, heads, width]`, for the requests in `slots`."""
        count = len(slots)
        if index == 0:
            self.slots[:count] = slots
        inputs = mixed_qkv.view(count, self.tokens, -1)
        self.inputs[index, :count] = inputs
        scratch = conv_states.index_select(0, slots.clamp_min(0))
        convolved = causal_conv1d_update(
            inputs.transpose(1, 2), scratch, layer.conv1d.weight, layer.conv1d.bias, layer.activation
        ).transpose(1, 2)
        keys, values = self.keys[index, :count].flatten(2), self.values[index, :count].flatten(2)
        widths = keys.shape[2], keys.shape[2], values.shape[2]
        queries, new_keys, new_values = convolved.split(widths, dim=2)
        keys.copy_(new_keys)
        values.copy_(new_values)
        g = fused_gdn_gating(layer.A_log, a.contiguous(), layer.dt_bias)
        self.g[index, :count] = g.view(count, self.tokens, -1)
        self.beta[index, :count].copy_(b.view(count, self.tokens, -1)).sigmoid_()
        return self._delta_rule(index, count, ssm_states, queries.contiguous(), disable_state_update=True)

    def commit(self, accepted: Tensor, states: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Advances each request's state over its `accepted` tokens of the last verify pass: 1 to `tokens`."""
        count = len(accepted)
        rejected = (self._offsets[: self.tokens] >= accepted[:, None])[..., None]
        # A token that neither decays the state nor writes to it leaves it as it was.
        self.g[:, :count].masked_fill_(rejected, 0)
        self.beta[:, :count].masked_fill_(rejected, 0)
        _, channels, width = states[0][0].shape
        # Rows that pad a CUDA graph may have no slot. They repeat the first row's write, to no effect.
        rows = self._rows[:count].masked_fill(self.slots[:count] < 0, 0)
        slots = self.slots[rows]
        taps = (accepted[rows, None] + self._offsets[:width])[:, None].expand(-1, channels, -1)
        for index, (conv_states, ssm_states) in enumerate(states):
            unused_queries = self.keys[index, :count]
            self._delta_rule(index, count, ssm_states, unused_queries, disable_output_calculation=True)
            history = torch.cat((conv_states[slots], self.inputs[index, rows].transpose(1, 2)), dim=2)
            conv_states[slots] = history.gather(2, taps)
