"""Images on the embedded engine: the text model, with the tower's embeddings and mRoPE's positions put in."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from ....api.generator import Prompt
from ....checkpoint import Checkpoint
from ....checkpoint.vision_config import VisionConfig
from ....layers.media import continued, prepare_prompt
from ....layers.tower import embed_media, load_tower, tower_of


@contextlib.contextmanager
def with_media(
    model: Any, config: VisionConfig, embeddings: torch.Tensor, rows: torch.Tensor, positions: torch.Tensor
) -> Iterator[None]:
    """Puts in the media's embeddings and positions for one sequence, whose whole prompt is the next pass."""

    def put_embeddings(_module: Any, _inputs: Any, output: torch.Tensor) -> None:
        output[0, rows] = embeddings.to(output)
        first_pass.remove()

    def rotate(module: Any, inputs: tuple[torch.Tensor, ...], _output: Any) -> tuple[torch.Tensor, ...]:
        states, indices = inputs
        own = continued(positions.to(indices.device), int(indices.max()) + 1)[:, indices]
        # This computes the module's own angles for each axis alone. Each frequency then takes those of its
        # axis.
        tables = [torch.stack(module.forward(states, axis)) for axis in own]
        chosen = [tables[axis][..., column] for column, axis in enumerate(config.rope_axes * 2)]
        return torch.stack(chosen, dim=-1).unbind()

    first_pass = model.model.embed_tokens.register_forward_hook(put_embeddings)
    with first_pass, model.model.rotary_emb.register_forward_hook(rotate):
        yield


class ImageReader:
    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        self._model, self._config = model, tower_of(checkpoint).config
        self._tower = load_tower(tower_of(checkpoint), model.dtype, model.device)

    def prompt(self, text: str, images: Sequence[Any], encode: Callable[[str], list[int]]) -> Prompt:
        """`text` has a placeholder for each image. The tower runs when the prompt's turn comes."""
        prepared = prepare_prompt(text, {"image": list(images)}, self._config, encode)

        def with_images() -> AbstractContextManager[None]:
            embeddings = embed_media(self._tower, prepared.patches, prepared.grids)
            return with_media(self._model, self._config, embeddings, prepared.rows, prepared.positions)

        return Prompt(prepared.token_ids, with_images)
