"""Loads the vision tower as Transformers' own: Qwen3.5's, or under 4.57 the equivalent one of Qwen3-VL."""

import dataclasses
import importlib
import importlib.util
from typing import Any

import torch
import transformers

from ..checkpoint import Checkpoint
from ..checkpoint.vision import VisionTower
from ..findings import refusal
from ..weights.codecs import dequantize, read_plain
from ..weights.reader import Reader

_FAMILIES = {"qwen3_5": "Qwen3_5VisionModel", "qwen3_vl": "Qwen3VLVisionModel"}


def tower_of(checkpoint: Checkpoint) -> VisionTower:
    """Returns the vision tower of a checkpoint that `why_no_images` has passed."""
    assert checkpoint.vision is not None
    return checkpoint.vision


def tower_class() -> Any:
    """Returns Transformers' class for the tower. Raises if this environment can't take images."""
    if importlib.util.find_spec("PIL") is None:
        raise refusal("package-missing", "images need Pillow", "pip install pillow")
    for family, name in _FAMILIES.items():
        if importlib.util.find_spec(f"transformers.models.{family}"):
            return getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)
    message = f"the vision tower needs Transformers 4.57 or later, and {transformers.__version__} is here"
    raise refusal("transformers-too-old", message, "use TensorRT-LLM 1.2.1, or unset TRTLLM_QWEN35_VISION")


def load_tower(stored: VisionTower, dtype: torch.dtype, device: torch.device) -> Any:
    cls, config, tensors, reader = tower_class(), stored.config, stored.weights, Reader()

    def build(**changes: int) -> Any:
        settings = dataclasses.asdict(config.tower) | changes
        made = cls.config_class(**settings, hidden_act=config.hidden_act, deepstack_visual_indexes=[])
        return cls._from_config(made, dtype=dtype, attn_implementation="sdpa")

    with torch.device("meta"):
        tower = build()
    # Rotary frequencies are computed, not loaded, and each release does it its own way.
    for name, child in build(depth=0, spatial_merge_size=1, out_hidden_size=1).named_children():
        if next(child.buffers(), None) is not None:
            setattr(tower, name, child)
    state = {name: read_plain(tensor, reader).to(device, dtype) for name, tensor in tensors.plain.items()}
    state |= {name: dequantize(linear, reader, dtype).to(device) for name, linear in tensors.linears.items()}
    tower.load_state_dict(state, strict=True, assign=True)
    return tower.to(device).requires_grad_(False).eval()


def embed_media(tower: Any, patches: torch.Tensor, grids: torch.Tensor) -> torch.Tensor:
    """One embedding for each of the prompt's image and video tokens.

    Each item goes through the tower alone, so that the memory needed doesn't grow with their number.
    """
    embeddings = []
    for item, grid in zip(patches.split(grids.prod(1).tolist()), grids.split(1), strict=True):
        output = tower(item.to(tower.device, tower.dtype), grid_thw=grid.to(tower.device))
        embeddings.append(output[0] if isinstance(output, tuple) else output.pooler_output)
    return torch.cat(embeddings)
