"""Qwen3.5's multi-token prediction head, as the host's MTP worker calls it."""

from types import SimpleNamespace
from typing import Any

import torch
from tensorrt_llm._torch.models.modeling_qwen3_next import Qwen3NextFullAttentionDecoderLayer
from tensorrt_llm._torch.modules.linear import Linear
from tensorrt_llm._torch.modules.rms_norm import RMSNorm
from torch import Tensor, nn


class MtpHead(nn.Module):
    """Its parameters have the checkpoint's names under `mtp.`. It shares the embedding and `lm_head`."""

    def __init__(self, model_config: Any, aux_stream: Any) -> None:
        super().__init__()
        config = model_config.pretrained_config
        width, dtype = config.hidden_size, config.dtype
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            RMSNorm(hidden_size=width, eps=config.rms_norm_eps, dtype=dtype, use_gemma=True) for _ in range(3)
        )
        self.fc = Linear(2 * width, width, bias=False, dtype=dtype, skip_create_weights_in_init=True)
        # Its KV cache is that of the layer after the model's last.
        layer = Qwen3NextFullAttentionDecoderLayer(model_config, config.num_hidden_layers, aux_stream)
        self.layers = nn.ModuleList([layer])

    def forward(
        self,
        *,
        input_ids: Tensor,
        position_ids: Tensor,
        hidden_states: Tensor,
        attn_metadata: Any,
        embed_tokens: Any,
        **_: Any,
    ) -> Tensor:
        """Each of `input_ids` is the token that follows its row of `hidden_states`."""
        embeddings = self.pre_fc_norm_embedding(embed_tokens(input_ids))
        joined = self.fc(torch.cat((embeddings, self.pre_fc_norm_hidden(hidden_states)), dim=-1))
        outputs, residual = self.layers[0](
            position_ids=torch.atleast_2d(position_ids),
            hidden_states=joined,
            attn_metadata=attn_metadata,
            residual=None,
        )
        # Host fault: its later draft passes have one token per request, but keep the multi-token attention
        # mode.
        attn_metadata.use_spec_decoding = False
        return self.norm(outputs, residual)[0]

    def shared_head(self, hidden_states: Tensor, lm_head: Any, *_: Any) -> Tensor:
        """Returns the logits of this rank's vocabulary shard. The worker compares the ranks' maxima."""
        gathers, lm_head.gather_output = lm_head.gather_output, False
        try:
            return lm_head(hidden_states).float()
        finally:
            lm_head.gather_output = gathers


def draft_model(
    model_config: Any, _draft_config: None, lm_head: Any, decoder: Any, *_: Any, **__: Any
) -> Any:
    """Stands in for the host's `get_draft_model`, which knows its own models' heads only."""
    head = MtpHead(model_config, decoder.aux_stream)
    return SimpleNamespace(mtp_layers=[head], embed_tokens=decoder.embed_tokens, lm_head=lm_head)
