"""Qwen3.5's text model in float32, reading each weight from its shard as it is needed.

It is plain torch, because the Transformers beside a host may lack the model, or pick GPU kernels for it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ...checkpoint import Checkpoint
from ...checkpoint.config import LINEAR_ATTENTION
from ...checkpoint.layout import EMBEDDING, LM_HEAD, MLP_PARTS
from ...formats import Linear
from ...formats.plain import as_linear
from ...weights.codecs import decode, encoded, read_plain, row_chunks
from ...weights.reader import Reader
from . import mixers
from .packing import Packing

_TILE_ELEMENTS = 1 << 22  # This is small enough for the allocator to reuse, and large enough for a fast GEMM.
_LOGIT_ELEMENTS = 1 << 26
_ONEDNN_ROWS = 32  # oneDNN compiles a kernel for each new shape, which an expert's few tokens don't repay


@dataclass(frozen=True)
class Block:
    """Half a layer: what reads the residual stream through one norm, and adds to it."""

    layer: int
    kind: str

    def __str__(self) -> str:
        return f"model.layers.{self.layer}.{self.kind}"


def _heads(x: torch.Tensor, size: int) -> torch.Tensor:
    return x.unflatten(1, (-1, size)).transpose(0, 1)


class Reference:
    """Hidden states are `[rows, hidden size]`, with the rows of a `Packing`.

    Subclasses round as a server would, or make a server's mistakes.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.config, self._tensors, self._reader = checkpoint.config, checkpoint.tensors, Reader()

    def blocks(self) -> Iterator[Block]:
        for layer, kind in enumerate(self.config.layer_types):
            yield Block(layer, "linear_attn" if kind == LINEAR_ATTENTION else "self_attn")
            yield Block(layer, "mlp")

    def embed(self, packing: Packing) -> torch.Tensor:
        return read_plain(self._tensors.plain[EMBEDDING], self._reader)[packing.tokens].float()

    def output(self, block: Block, hidden: torch.Tensor, packing: Packing) -> torch.Tensor:
        """What the block adds to `hidden`."""
        norm = "post_attention_layernorm" if block.kind == "mlp" else "input_layernorm"
        x = self._norm(hidden, f"model.layers.{block.layer}.{norm}")
        if block.kind == "mlp":
            return self._moe(str(block), x) if self.config.num_experts else self._dense(str(block), x)
        mixer = self._linear_attention if block.kind == "linear_attn" else self._attention
        return mixer(str(block), x, packing)

    def final_states(self, packing: Packing) -> torch.Tensor:
        hidden = self.embed(packing)
        for block in self.blocks():
            hidden = self._as_residual(hidden.add_(self.output(block, hidden, packing)))
        return hidden

    def logits(self, hidden: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yields logits for a few rows at a time, since a real model has a megabyte of them for each row."""
        tied = as_linear(LM_HEAD, self._tensors.plain[EMBEDDING])
        for run in hidden.split(max(_LOGIT_ELEMENTS // self.config.vocab_size, 1)):
            yield self._apply(self._tensors.linears.get(LM_HEAD, tied), self._norm(run, "model.norm"))

    def _as_residual(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden

    def _as_cached(self, keys_or_values: torch.Tensor) -> torch.Tensor:
        return keys_or_values

    def _as_stored(self, linear: Linear, weight_rows: torch.Tensor) -> torch.Tensor:
        return weight_rows

    def _rotate(self, x: torch.Tensor) -> torch.Tensor:
        return mixers.rotate(self.config, x)

    def _convolve(self, x: torch.Tensor, taps: torch.Tensor) -> torch.Tensor:
        return mixers.convolve(x, taps)

    def _delta_rule(self, *inputs: torch.Tensor) -> torch.Tensor:
        return mixers.delta_rule(*inputs)

    def _plain(self, name: str) -> torch.Tensor:
        return self._reader.read(self._tensors.plain[name]).float()

    def _norm(self, x: torch.Tensor, name: str, offset: float = 1.0) -> torch.Tensor:
        weight = offset + self._plain(f"{name}.weight")
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.config.rms_norm_eps) * weight

    def _apply(self, linear: Linear, x: torch.Tensor) -> torch.Tensor:
        result, tensors = torch.empty(len(x), linear.rows), encoded(linear, self._reader)
        if len(x) >= _ONEDNN_ROWS and torch.backends.mkldnn.is_available():
            x = x.contiguous().to_mkldnn()  # torch's default, MKL, runs at half speed on some AMD processors
        for rows in row_chunks(linear, _TILE_ELEMENTS):
            weight_rows = self._as_stored(linear, decode(linear, tensors, torch.float32, rows))
            result[:, rows] = F.linear(x, weight_rows).to_dense()
        return result

    def _linear(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return self._apply(self._tensors.linears[name], x)

    def _mlp(self, x: torch.Tensor, gate: Linear, up: Linear, down: Linear) -> torch.Tensor:
        return self._apply(down, F.silu(self._apply(gate, x), inplace=True).mul_(self._apply(up, x)))

    def _dense(self, stem: str, x: torch.Tensor) -> torch.Tensor:
        return self._mlp(x, *(self._tensors.linears[f"{stem}.{part}"] for part in MLP_PARTS))

    def _moe(self, stem: str, x: torch.Tensor) -> torch.Tensor:
        scores, chosen = self._linear(f"{stem}.gate", x).topk(self.config.num_experts_per_tok)
        router_weights, experts = scores.softmax(-1), self._tensors.experts[f"{stem}.experts"]
        result = self._dense(f"{stem}.shared_expert", x)
        result *= self._linear(f"{stem}.shared_expert_gate", x).sigmoid()
        for expert in chosen.unique().tolist():
            rows, places = torch.where(chosen == expert)
            output = self._mlp(x[rows], *experts[3 * expert : 3 * expert + 3])
            result.index_add_(0, rows, output * router_weights[rows, places, None])
        return result

    def _attention(self, stem: str, x: torch.Tensor, packing: Packing) -> torch.Tensor:
        size = self.config.head_dim
        query, gate = _heads(self._linear(f"{stem}.q_proj", x), 2 * size).chunk(2, dim=-1)
        key, value = (_heads(self._linear(f"{stem}.{part}_proj", x), size) for part in "kv")
        query, key = self._norm(query, f"{stem}.q_norm"), self._norm(key, f"{stem}.k_norm")
        mixed = torch.empty_like(query)
        for rows in packing.rows:
            cached = self._as_cached(self._rotate(key[:, rows])), self._as_cached(value[:, rows])
            mixed[:, rows] = mixers.attend(self._rotate(query[:, rows]), *cached)
        return self._linear(f"{stem}.o_proj", (mixed * gate.sigmoid()).transpose(0, 1).flatten(1))

    def _linear_attention(self, stem: str, x: torch.Tensor, packing: Packing) -> torch.Tensor:
        config = self.config
        qkv, z, b, a = (self._linear(f"{stem}.in_proj_{part}", x) for part in ("qkv", "z", "b", "a"))
        log_decay = -self._plain(f"{stem}.A_log").exp() * F.softplus(a + self._plain(f"{stem}.dt_bias"))
        beta, log_decay = _heads(b.sigmoid(), 1), _heads(log_decay, 1)
        taps = self._plain(f"{stem}.conv1d.weight")[:, 0].T.contiguous()
        z = _heads(z, config.linear_value_head_dim)
        mixed = torch.empty_like(z)
        for rows in packing.rows:
            convolved = F.silu(self._convolve(qkv[rows], taps), inplace=True)
            query, key, value = convolved.tensor_split((config.key_dim, 2 * config.key_dim), dim=1)
            query, key = (_heads(part, config.linear_key_head_dim) for part in (query, key))
            value = _heads(value, config.linear_value_head_dim)
            mixed[:, rows] = self._delta_rule(query, key, value, beta[:, rows], log_decay[:, rows])
        gated = self._norm(mixed, f"{stem}.norm", offset=0.0) * F.silu(z)
        return self._linear(f"{stem}.out_proj", gated.transpose(0, 1).flatten(1))
