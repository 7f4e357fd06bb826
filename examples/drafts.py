"""Qwen3.5's MTP head and an EAGLE3 draft in plain torch, with the tensor names of published checkpoints.

Both read a sequence of rows. A row is the state of a token and the embedding of the token after it, and
predicts the token after that. To draft further, append the last row's new state and the token it predicted.
"""

import copy

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, Qwen3_5MoeTextConfig, Qwen3_5TextConfig
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3_5 import modeling_qwen3_5 as dense
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as moe


def causal_mask(length: int) -> Tensor:
    return torch.full((1, 1, length, length), -torch.inf).triu(1)


class MtpHead(nn.Module):
    def __init__(self, target: Qwen3_5TextConfig | Qwen3_5MoeTextConfig) -> None:
        super().__init__()
        config, width = copy.deepcopy(target), target.hidden_size
        config.layer_types, config._attn_implementation = ["full_attention"], "eager"
        is_moe = isinstance(config, Qwen3_5MoeTextConfig)
        layer = moe.Qwen3_5MoeDecoderLayer if is_moe else dense.Qwen3_5DecoderLayer
        self.pre_fc_norm_embedding = dense.Qwen3_5RMSNorm(width, config.rms_norm_eps)
        self.pre_fc_norm_hidden = dense.Qwen3_5RMSNorm(width, config.rms_norm_eps)
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList([layer(config, 0)])
        self.norm = dense.Qwen3_5RMSNorm(width, config.rms_norm_eps)
        self.rotary = dense.Qwen3_5TextRotaryEmbedding(config)

    def from_target(self, hidden_states: tuple[Tensor, ...]) -> Tensor:
        """The rows' states, from the target's `output_hidden_states`. The last is after its final norm."""
        return hidden_states[-1]

    def forward(
        self, states: Tensor, embeddings: Tensor, lm_head: nn.Module, positions: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The new states, and logits. `positions` are the states' own, on mRoPE's three axes."""
        batch, length, _ = states.shape
        x = self.fc(torch.cat((self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states)), -1))
        angles = self.rotary(x, torch.arange(length).expand(3, batch, -1) if positions is None else positions)
        x = self.norm(self.layers[0](x, position_embeddings=angles, attention_mask=causal_mask(length)))
        return x, lm_head(x)

    def token_ids(self, draft_ids: Tensor) -> Tensor:
        return draft_ids


class Eagle3Layer(llama.LlamaDecoderLayer):
    """Its attention reads the embedding and the state side by side."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config, 0)
        self.hidden_norm = llama.LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.self_attn, name).out_features
            setattr(self.self_attn, name, nn.Linear(2 * config.hidden_size, outputs, bias=False))

    def forward(self, states: Tensor, embeddings: Tensor, angles: tuple[Tensor, Tensor]) -> Tensor:
        both = torch.cat((self.input_layernorm(embeddings), self.hidden_norm(states)), -1)
        x = states + self.self_attn(both, angles, causal_mask(states.shape[1]))[0]
        return x + self.mlp(self.post_attention_layernorm(x))


class Eagle3Draft(nn.Module):
    """It predicts in a smaller vocabulary of its own. `d2t` is what a token's id there lacks."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        config, width = copy.deepcopy(config), config.hidden_size
        config._attn_implementation = "eager"
        self.captured = config.eagle_config["eagle_aux_hidden_state_layer_ids"]
        self.fc = nn.Linear(len(self.captured) * width, width, bias=False)
        self.midlayer = Eagle3Layer(config)
        self.norm = llama.LlamaRMSNorm(width, config.rms_norm_eps)
        self.lm_head = nn.Linear(width, config.draft_vocab_size, bias=False)
        self.register_buffer("d2t", torch.zeros(config.draft_vocab_size, dtype=torch.int64))
        self.register_buffer("t2d", torch.zeros(config.vocab_size, dtype=torch.bool))
        self.rotary = llama.LlamaRotaryEmbedding(config)

    def keep_tokens(self, token_ids: Tensor) -> None:
        self.d2t.copy_(token_ids - torch.arange(len(token_ids)))
        self.t2d[token_ids] = True

    def from_target(self, hidden_states: tuple[Tensor, ...]) -> Tensor:
        """The first of `output_hidden_states` is the embedding, so a layer's output is one further on."""
        return self.fc(torch.cat([hidden_states[layer + 1] for layer in self.captured], -1))

    def forward(self, states: Tensor, embeddings: Tensor, lm_head: nn.Module) -> tuple[Tensor, Tensor]:
        """The new states, which unlike MTP's are from before the norm, and logits by its own head."""
        x = self.midlayer(states, embeddings, self.rotary(states, torch.arange(states.shape[1])[None]))
        return x, self.lm_head(self.norm(x))

    def token_ids(self, draft_ids: Tensor) -> Tensor:
        return draft_ids + self.d2t[draft_ids]
