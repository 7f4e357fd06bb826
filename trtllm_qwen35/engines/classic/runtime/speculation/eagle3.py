"""Fits a published EAGLE3 draft to the host's own model of one."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensorrt_llm._torch.models.checkpoints.hf.weight_mapper import HfWeightMapper

from .....checkpoint.eagle3 import Eagle3Draft, host_name
from ..steps import Step


def draft_model(
    draft: Eagle3Draft, original: Callable[..., Any], model_config: Any, draft_config: Any, *args: Any
) -> Any:
    """Wraps the host's `get_draft_model`, which takes the draft's config as it finds it."""
    target, config = model_config.pretrained_config, draft_config.pretrained_config
    config.torch_dtype = target.dtype  # they share the embedding and the KV cache
    config.max_position_embeddings = target.max_position_embeddings
    config.draft_vocab_size = draft.draft_vocab_size
    config.tie_word_embeddings = False
    # Transformers 4 and 5 each write these where the other's readers don't look.
    config.rope_theta, config.rope_scaling = draft.rope_theta, draft.rope_scaling
    config.eagle_config = getattr(config, "eagle_config", None) or {}
    return original(model_config, draft_config, *args)


def load_draft(model: Any, weights: Mapping[str, torch.Tensor]) -> None:
    # Host fault, in 1.2.0rc1: it maps the draft's weights by the target's heads and tied embeddings.
    mapper = HfWeightMapper()
    mapper.init_model_and_config(model.draft_model, model.draft_model.model_config)
    renamed = {host_name(name): tensor for name, tensor in weights.items()}
    model.draft_model.load_weights(weights=renamed, weight_mapper=mapper)
    model.draft_model.load_weights_from_target_model(model)


class CapturedStates:
    """Host faults: it holds the target's states in BF16 whatever the model, and anew for each CUDA graph."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._buffer: torch.Tensor | None = None

    def share(self, step: Step) -> None:
        if self._buffer is None:
            self._buffer = torch.empty_like(step.spec_metadata.hidden_states, dtype=self._dtype)
        step.spec_metadata.hidden_states = self._buffer
