"""The vision tower: its tensors, checked against its settings."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..findings import first_few, refusal
from ..formats import FLOATS, Linear, TensorInfo
from .config import TextConfig
from .files import Json
from .parts import Part
from .vision_config import TowerConfig, VisionConfig, parse_vision_config

_PREFIX = "visual."


@dataclass(frozen=True)
class TowerWeights:
    """The tower's tensors, by their parameters' names inside the tower."""

    plain: dict[str, TensorInfo]
    linears: dict[str, Linear]


def _modules(config: TowerConfig) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each module that has a weight and a bias, with the weight's shape."""
    hidden, inner, patch = config.hidden_size, config.intermediate_size, config.patch_size
    yield "patch_embed.proj", (hidden, config.in_channels, config.temporal_patch_size, patch, patch)
    for index in range(config.depth):
        yield f"blocks.{index}.norm1", (hidden,)
        yield f"blocks.{index}.attn.qkv", (3 * hidden, hidden)
        yield f"blocks.{index}.attn.proj", (hidden, hidden)
        yield f"blocks.{index}.norm2", (hidden,)
        yield f"blocks.{index}.mlp.linear_fc1", (inner, hidden)
        yield f"blocks.{index}.mlp.linear_fc2", (hidden, inner)
    merged = hidden * config.spatial_merge_size**2
    yield "merger.norm", (hidden,)
    yield "merger.linear_fc1", (merged, merged)
    yield "merger.linear_fc2", (config.out_hidden_size, merged)


@dataclass(frozen=True, eq=False)
class VisionTower(Part):
    """`config` and `weights` raise `Qwen35Error` for a broken tower, which stops no text request."""

    folder: Path
    raw_config: Json
    text_config: TextConfig

    @cached_property
    def config(self) -> VisionConfig:
        return parse_vision_config(self.folder, self.raw_config, self.text_config)

    @cached_property
    def weights(self) -> TowerWeights:
        """The tower's weights. Every stored tensor must have its place among them."""
        tower = self.config.tower
        left = {name: tensor for name, tensor in self.tensors.items() if not name.endswith("inv_freq")}
        shapes: dict[str, tuple[int, ...]] = {
            "pos_embed.weight": (tower.num_position_embeddings, tower.hidden_size)
        }
        linears = {}
        for name, shape in _modules(tower):
            shapes[f"{name}.bias"] = shape[:1]
            linear = self.linears.get(_PREFIX + name)
            if linear and (linear.rows, linear.columns) == shape:
                linears[f"{name}.weight"] = linear
                for tensor in linear.tensors:
                    del left[f"{linear.name}.{tensor.name.rpartition('.')[2]}"]
            else:
                shapes[f"{name}.weight"] = shape
        plain = {name: left.pop(_PREFIX + name) for name in shapes if _PREFIX + name in left}

        missing = [_PREFIX + name for name in shapes if name not in plain]
        misshapen = [str(t) for name, t in plain.items() if t.shape != shapes[name] or t.dtype not in FLOATS]
        fix = "use the config.json that was saved with these weights, or leave TRTLLM_QWEN35_VISION unset"
        for code, message, names in (
            ("tensor-missing", "the vision tower lacks", missing),
            ("tensor-misshapen", "vision_config calls for another shape or type of", misshapen),
            ("tensor-unexpected", "the vision tower has no place for", [t.name for t in left.values()]),
        ):
            if names:
                raise refusal(code, f"{message} {first_few(names)}", fix, self.folder)
        return TowerWeights(plain, linears)
