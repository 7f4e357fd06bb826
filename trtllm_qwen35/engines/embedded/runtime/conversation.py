"""Keeps the last conversation's keys and values, with snapshots of its recurrent state."""

import io
from typing import Any

import torch

from ....checkpoint.config import LINEAR_ATTENTION
from ....reuse.index import INTERVAL, SnapshotIndex
from ....reuse.turns import Headers

MOST_SNAPSHOTS = 8
_BLOCK = 32


def forward(model: Any, tokens: list[int], cache: Any, **options: Any) -> Any:
    inputs = torch.tensor([tokens], device=model.device)
    return model(input_ids=inputs, past_key_values=cache, use_cache=True, logits_to_keep=1, **options)


@torch.inference_mode()
def continues_prompts(model: Any) -> bool:
    """Whether Transformers can continue from a recurrent state with several tokens in one step.

    Older releases drop the state then, so the first layer's output does not depend on the earlier tokens.
    """
    caches = [forward(model, [token] * 4, None).past_key_values for token in (0, 1)]
    if model.config.layer_types[0] != LINEAR_ATTENTION or not hasattr(caches[0], "layers"):
        return False
    outputs = [forward(model, [2, 3], cache, output_hidden_states=True).hidden_states[1] for cache in caches]
    return not torch.equal(*outputs)


class Conversation:
    """Every snapshot is of a prefix of the one sequence whose keys and values are kept."""

    def __init__(self, model: Any, headers: Headers, capacity: int) -> None:
        self._model, self._headers, self._index = model, headers, SnapshotIndex(capacity, _BLOCK)
        self._is_linear = [kind == LINEAR_ATTENTION for kind in model.config.layer_types]
        self._snapshots: dict[int, bytes] = {}
        self._cache: Any = None

    def forget(self) -> None:
        self._index.clear()
        self._cache = None

    def _save(self, row: int) -> None:
        """Saves a snapshot as bytes: it takes CPU memory, and each tensor is restored to its own device."""
        layers = {index: layer for index, layer in enumerate(self._cache.layers) if self._is_linear[index]}
        torch.save(layers, stream := io.BytesIO())
        self._snapshots[row] = stream.getvalue()

    def _restore(self, row: int, length: int) -> None:
        saved = torch.load(io.BytesIO(self._snapshots[row]), weights_only=False)
        for index, layer in enumerate(self._cache.layers):
            if self._is_linear[index]:
                self._cache.layers[index] = saved[index]
            else:
                layer.keys, layer.values = layer.keys[..., :length, :], layer.values[..., :length, :]

    def read(self, tokens: list[int], salt: str | None) -> tuple[Any, int]:
        """Returns the model's output for the prompt, and how many of its tokens were reused."""
        prompt = self._index.prefixes(tokens, self._headers.turns(tokens), salt)
        self._index.forget_others(prompt)
        position = reused = self._index.deepest(prompt)
        if reused:
            self._restore(self._index.row(prompt, reused), reused)
        else:
            self._cache = None
        self._index.begin(prompt, reused)
        while True:
            end = self._index.chunk_end(prompt, position, min(position + INTERVAL, len(tokens)))
            output = forward(self._model, tokens[position:end], self._cache)
            self._cache, position = output.past_key_values, end
            if end == len(tokens):
                return output, reused
            if self._index.wants(prompt, end):
                self._save(self._index.claim(prompt, end))
