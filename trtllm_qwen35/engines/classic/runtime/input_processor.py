"""Turns a request's images and video into what the workers take, in the process that makes the `LLM`."""

from pathlib import Path
from typing import Any

import torch
from tensorrt_llm.inputs.registry import DefaultInputProcessor

from ....checkpoint import cached_checkpoint
from ....layers.media import PREPARED, prepare_prompt, with_limits
from ....layers.tower import tower_of

MEDIA = "qwen35_media"


def mrope_config(positions: torch.Tensor) -> dict[str, torch.Tensor]:
    """`positions` is `[3, tokens]`. A generated token's position is its index plus the delta."""
    delta = int(positions.max()) + 1 - positions.shape[1] if positions.numel() else 0
    return {
        "mrope_position_ids": positions[:, None].int(),
        "mrope_position_deltas": torch.tensor([[delta]], dtype=torch.int32),
    }


class InputProcessor:
    """This is no subclass of `DefaultInputProcessor`, because the host takes those for text-only."""

    # Hashes serve only block reuse, which prompts with media bypass.
    multimodal_hashing_supported = False
    support_mm_disagg = False

    def __init__(self, model_path: Any, config: Any, tokenizer: Any, **_: Any) -> None:
        self.model_path, self.config, self.tokenizer = model_path, config, tokenizer
        self._text = DefaultInputProcessor(None, None, tokenizer)
        self._vision = tower_of(cached_checkpoint(Path(config.name_or_path), config.config_overrides)).config

    def __call__(self, inputs: dict[str, Any], sampling_params: Any) -> tuple[list[int], Any]:
        media = inputs.get("multi_modal_data") or {}
        if all(isinstance(items, list | tuple) and not items for items in media.values()):
            return self._text(inputs, sampling_params)
        if PREPARED in media:  # Our routes do this work off the event loop.
            (prompt,) = media[PREPARED]
        else:
            config = with_limits(self._vision, inputs.get("mm_processor_kwargs") or {})
            prompt = prepare_prompt(
                inputs["prompt"], media, config, lambda text: self._text({"prompt": text}, sampling_params)[0]
            )
        pixels = {"rows": prompt.rows, "patches": prompt.patches, "grids": prompt.grids}
        data = {"mrope_config": mrope_config(prompt.positions), MEDIA: pixels}
        return prompt.token_ids, {"multimodal_data": data}
