"""Modules that hold quantized weights as they are stored, and decode a few rows at each use."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from ..formats import Linear
from ..weights.codecs import decode, encoded, row_chunks
from ..weights.reader import Reader


class DecodingLinear(nn.Module):
    def __init__(self, linear: Linear, reader: Reader, device: torch.device) -> None:
        super().__init__()
        self.stored, self.in_features, self.out_features = linear, linear.columns, linear.rows
        for name, tensor in encoded(linear, reader).items():
            self.register_buffer(name, tensor.to(device), persistent=False)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        tensors = dict(self.named_buffers())
        runs = (decode(self.stored, tensors, inputs.dtype, rows) for rows in row_chunks(self.stored))
        return torch.cat([functional.linear(inputs, weight) for weight in runs], dim=-1)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.stored.format.name}"


class DecodingExperts(nn.Module):
    """Replaces Transformers 5's stacked experts, and decodes only the experts that a token chose."""

    def __init__(self, parts: Sequence[nn.Module]) -> None:
        """`parts` has the gate, up and down projections of each expert in turn."""
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        total = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            tokens, ranks = torch.where(top_k_index == expert)
            gate, up, down = (self.parts[3 * expert + part] for part in range(3))
            inputs = hidden_states[tokens]
            outputs = down(functional.silu(gate(inputs)) * up(inputs)) * top_k_weights[tokens, ranks, None]
            total.index_add_(0, tokens, outputs.to(total.dtype))
        return total
