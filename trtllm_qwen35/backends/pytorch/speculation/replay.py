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


class Replay:
    """One for each cache. Its buffers have a row for each decoding request of a step, in their order."""

    def __init__(self, cache: Any, layers: Sequence[Any], sequences: int, tokens: int) -> None:
        """`tokens` is what a request has in a step: its last token, and then its draft."""
        self.cache, self.layers, self.tokens = cache, list(layers), tokens
        windows, states = (
            cache.get_conv_states(layers[0].layer_idx),
            cache.get_ssm_states(layers[0].layer_idx),
        )
        channels, (value_heads, key_width, value_width) = windows.shape[1], states.shape[1:]
        key_heads = (channels - value_heads * value_width) // (2 * key_width)
        each = (len(layers), sequences, tokens)
        self.inputs = windows.new_zeros(*each, channels)
        self.keys = windows.new_zeros(*each, key_heads, key_width)
        self.values = windows.new_zeros(*each, value_heads, value_width)
        self.log_decays = windows.new_zeros(*each, value_heads, dtype=torch.float32)
        self.strengths = torch.zeros_like(self.log_decays)
        self.slots = windows.new_zeros(sequences, dtype=torch.int32)
        self._rows = torch.arange(sequences, device=windows.device)
        self._starts = torch.arange(sequences + 1, device=windows.device) * tokens
        self._offsets = torch.arange(max(tokens, windows.shape[2]), device=windows.device)

    @property
    def nbytes(self) -> int:
        return sum(
            kept.nbytes for kept in (self.inputs, self.keys, self.values, self.log_decays, self.strengths)
        )

    def _delta_rule(self, index: int, count: int, queries: Tensor, **what_to_skip: bool) -> Tensor:
        # As one packed row, because the kernel is compiled anew for each size of a batch.
        kept = (self.keys, self.values, self.log_decays, self.strengths)
        keys, values, log_decays, strengths = (buffer[index, :count].flatten(0, 1)[None] for buffer in kept)
        return fused_recurrent_gated_delta_rule_update_fwd(
            q=queries.view(keys.shape),
            k=keys,
            v=values,
            g=log_decays,
            beta=strengths,
            scale=keys.shape[-1] ** -0.5,
            initial_state_source=self.cache.get_ssm_states(self.layers[index].layer_idx),
            initial_state_indices=self.slots,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=self._starts[: count + 1],
            **what_to_skip,
        )

    def verify(self, layer: Any, mixed_qkv: Tensor, a: Tensor, b: Tensor, *, slots: Tensor) -> Tensor:
        """The layer's outputs, `[1, tokens, heads, width]`, for the requests in `slots`."""
        index, count = self.layers.index(layer), len(slots)
        if index == 0:
            self.slots[:count] = slots
        inputs = mixed_qkv.view(count, self.tokens, -1)
        self.inputs[index, :count] = inputs
        scratch_windows = self.cache.get_conv_states(layer.layer_idx).index_select(0, slots.clamp_min(0))
        convolved = causal_conv1d_update(
            inputs.transpose(1, 2), scratch_windows, layer.conv1d.weight, layer.conv1d.bias, layer.activation
        ).transpose(1, 2)
        keys, values = self.keys[index, :count].flatten(2), self.values[index, :count].flatten(2)
        queries, new_keys, new_values = convolved.split(
            (keys.shape[2], keys.shape[2], values.shape[2]), dim=2
        )
        keys.copy_(new_keys)
        values.copy_(new_values)
        log_decays = fused_gdn_gating(layer.A_log, a.contiguous(), layer.dt_bias)
        self.log_decays[index, :count] = log_decays.view(count, self.tokens, -1)
        self.strengths[index, :count].copy_(b.view(count, self.tokens, -1)).sigmoid_()
        return self._delta_rule(index, count, queries.contiguous(), disable_state_update=True)

    def commit(self, accepted: Tensor) -> None:
        """For each request of the last verify pass, how many of its tokens stay: from 1 to `tokens`."""
        count = len(accepted)
        rejected = (self._offsets[: self.tokens] >= accepted[:, None])[..., None]
        # A token that neither decays the state nor writes to it leaves it as it was.
        self.log_decays[:, :count].masked_fill_(rejected, 0)
        self.strengths[:, :count].masked_fill_(rejected, 0)
        _, channels, width = self.cache.get_conv_states(self.layers[0].layer_idx).shape
        # Rows that pad a CUDA graph may have no slot. They repeat the first row's write, to no effect.
        rows = self._rows[:count].masked_fill(self.slots[:count] < 0, 0)
        slots = self.slots[rows]
        taps = (accepted[rows, None] + self._offsets[:width])[:, None].expand(-1, channels, -1)
        for index, layer in enumerate(self.layers):
            self._delta_rule(index, count, self.keys[index, :count], disable_output_calculation=True)
            windows = self.cache.get_conv_states(layer.layer_idx)
            history = torch.cat((windows[slots], self.inputs[index, rows].transpose(1, 2)), dim=2)
            windows[slots] = history.gather(2, taps)
