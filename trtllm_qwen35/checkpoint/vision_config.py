"""The settings of the vision tower and of its image and video processors."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, StrictInt, create_model

from .config import TextConfig, text_section
from .config_schema import RopeSections, up_to
from .files import Json, read_optional_json
from .validation import DEFAULT_IF_EMPTY, Section, Validator

VISION_START, VISION_END = "<|vision_start|>", "<|vision_end|>"
PADS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
PLACEHOLDERS = {kind: VISION_START + pad + VISION_END for kind, pad in PADS.items()}

_COPY = "copy it from the model that this one was made from"
# These are the released models' limits. Exports often leave out the processors' files.
_PIXELS = {"image": (65536, 16777216), "video": (4096, 25165824)}
RELEASED_ROPE_SECTIONS = [11, 11, 10]
_PROCESSOR_FILES = {"image": "preprocessor_config.json", "video": "video_preprocessor_config.json"}


@dataclass(frozen=True)
class TowerConfig:
    """Fields have the names that Transformers gives them."""

    depth: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    in_channels: int
    patch_size: int
    temporal_patch_size: int
    spatial_merge_size: int
    num_position_embeddings: int
    out_hidden_size: int


@dataclass(frozen=True)
class Scaling:
    """How large an image, or all frames of a video together, may be, and how values are normalized."""

    min_pixels: int
    max_pixels: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class VisionConfig:
    tower: TowerConfig
    hidden_act: str
    image_token_id: int
    video_token_id: int
    rope_sections: tuple[int, ...]
    rope_axes: tuple[int, ...]
    """For each rotary frequency, the axis that it turns with: 0 time, 1 height, 2 width."""
    image: Scaling
    video: Scaling

    @property
    def activation_values(self) -> int:
        """How many 16-bit values the tower holds at its peak, for the largest image or video."""
        tower = self.tower
        pixels = max(self.image.max_pixels, self.video.max_pixels // tower.temporal_patch_size)
        inputs = tower.in_channels * tower.temporal_patch_size * tower.patch_size**2
        # Attention rotates its queries and keys in float32.
        attention, mlp = 24 * tower.hidden_size, 3 * tower.hidden_size + 2 * tower.intermediate_size
        return pixels // tower.patch_size**2 * (inputs + max(attention, mlp))


_THREE = Field(strict=True, min_length=3, max_length=3, description="three numbers")
_Channel = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]
_Pixels = Annotated[StrictInt, up_to(1 << 40), DEFAULT_IF_EMPTY]


class _Size(BaseModel):
    shortest_edge: _Pixels = 0
    longest_edge: _Pixels = 0


class _Processor(BaseModel):
    size: Section
    image_std: Annotated[list[_Channel], _THREE, DEFAULT_IF_EMPTY] = [0.5] * 3
    image_mean: Annotated[list[_Channel], _THREE, DEFAULT_IF_EMPTY] = [0.5] * 3
    min_pixels: _Pixels = 0
    max_pixels: _Pixels = 0


class _MRope(BaseModel):
    mrope_section: Annotated[list[Annotated[StrictInt, Field(ge=0)]], _THREE, DEFAULT_IF_EMPTY] = (
        RELEASED_ROPE_SECTIONS
    )


def _validator(place: Path) -> Validator:
    return Validator("vision-config-invalid", _COPY, place, absent="None")


def _counts(validator: Validator, values: Json, keys: list[str], limit: int) -> Json:
    definitions: Json = {key: (StrictInt, up_to(limit)) for key in keys}
    return validator.parse(create_model("Counts", **definitions), values).model_dump()


def _section(validator: Validator, values: Json, key: str) -> Json:
    section = values.get(key) or {}
    if not isinstance(section, dict):
        raise validator.invalid(values, key, "an object")
    return section


def _scaling(folder: Path, kind: str) -> Scaling:
    """Transformers 5 saves both processors in one file, and 4 each in its own."""
    place = folder / "processor_config.json"
    saved = _section(_validator(place), read_optional_json(place), f"{kind}_processor")
    if not saved:
        place = folder / _PROCESSOR_FILES[kind]
        saved = read_optional_json(place)
    validator = _validator(place)
    processor = validator.parse(_Processor, saved)
    if not all(processor.image_std):
        raise validator.invalid(saved, "image_std", "above zero")
    size, (fewest, most) = validator.parse(_Size, processor.size), _PIXELS[kind]
    return Scaling(
        min_pixels=processor.min_pixels or size.shortest_edge or fewest,
        max_pixels=processor.max_pixels or size.longest_edge or most,
        mean=tuple(processor.image_mean),
        std=tuple(processor.image_std),
    )


def _rope_axes(config: TextConfig, sections: list[int]) -> tuple[int, ...]:
    """Frequencies take the three axes in turn, until height and width have had their share."""
    count = int(config.head_dim * config.partial_rotary_factor) // 2
    return tuple(i % 3 if i < 3 * sections[i % 3] else 0 for i in range(count))


def parse_vision_config(folder: Path, raw: Json, config: TextConfig) -> VisionConfig:
    validator = _validator(folder / "config.json")
    section = _section(validator, raw, "vision_config")
    if not section:
        raise validator.invalid(raw, "vision_config", "the tower's settings")
    tower = TowerConfig(**_counts(validator, section, [f.name for f in fields(TowerConfig)], 1 << 16))
    if tower.out_hidden_size != config.hidden_size:
        raise validator.invalid(section, "out_hidden_size", "the text model's hidden_size")
    if section.get("deepstack_visual_indexes"):
        raise validator.invalid(section, "deepstack_visual_indexes", "empty, as in every released Qwen3.5")
    token_ids = _counts(validator, raw, ["image_token_id", "video_token_id"], config.vocab_size - 1)
    sections = validator.parse(RopeSections, text_section(raw))
    rope = validator.parse(_MRope, sections.rope_parameters | sections.rope_scaling)
    return VisionConfig(
        tower=tower,
        hidden_act=str(section.get("hidden_act") or "gelu_pytorch_tanh"),
        rope_sections=tuple(rope.mrope_section),
        rope_axes=_rope_axes(config, rope.mrope_section),
        image=_scaling(folder, "image"),
        video=_scaling(folder, "video"),
        **token_ids,
    )
