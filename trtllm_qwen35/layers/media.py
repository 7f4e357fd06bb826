"""Turns a prompt with images and video into tokens, positions and patches, as Qwen3-VL's processor does.

That processor itself needs torchvision and files that exports leave out, and it differs by release.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..checkpoint.vision_config import (
    PADS,
    PLACEHOLDERS,
    VISION_END,
    VISION_START,
    Scaling,
    TowerConfig,
    VisionConfig,
)
from ..findings import Qwen35Error, refusal

PREPARED = "qwen35_prepared"
"""The kind of media, in `multi_modal_data`, that is a ready `MediaPrompt`."""
_ANY_PLACEHOLDER = re.compile(f"({'|'.join(map(re.escape, PLACEHOLDERS.values()))})")
_DEFAULT_FRAME_RATE = 2.0  # the rate at which the processor samples a video
_LARGEST_ASPECT_RATIO = 200


@dataclass(frozen=True)
class MediaPrompt:
    token_ids: list[int]
    positions: torch.Tensor
    """[3, tokens]: time, height and width."""
    rows: torch.Tensor
    """The tokens that the tower's outputs replace."""
    patches: torch.Tensor
    grids: torch.Tensor
    """For each image or video in the prompt's order, its frames, rows and columns of patches."""


def _invalid(message: str, fix: str) -> Qwen35Error:
    return refusal("media-invalid", message, fix)


def _picture(value: Any) -> Any:
    """Returns an RGB image from a PIL image, a `[height, width, 3]` array, or the host's tensor.

    That tensor is `[3, height, width]`, with values from 0 to 1.
    """
    from PIL import Image

    if isinstance(value, torch.Tensor) and value.dim() == 3 and len(value) == 3 and value.numel():
        if value.is_floating_point() and value.min() >= 0 and value.max() <= 1:
            value = (value.float() * 255).round().byte()
        value = value.permute(1, 2, 0).cpu().numpy() if value.dtype == torch.uint8 else value
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] == (3,):
        value = Image.fromarray(value)
    if not isinstance(value, Image.Image) or not all(value.size):
        fix = "check its URL; in Python, pass a PIL image or a [3, height, width] tensor of 0 to 1"
        raise _invalid("an image or a video could not be read", fix)
    return value.convert("RGB")


def _fitted(size: tuple[int, int], frames: int, step: int, scaling: Scaling) -> tuple[int, int]:
    """The nearest size in whole steps whose pixels, over all frames, are within the limits."""
    if max(size) > _LARGEST_ASPECT_RATIO * min(size):
        message = f"an image of {size[0]} x {size[1]} has sides more than {_LARGEST_ASPECT_RATIO} to 1"
        raise _invalid(message, "crop or pad it")
    steps, pixels = [round(side / step) for side in size], frames * math.prod(size)
    rounded = frames * math.prod(steps) * step**2
    if rounded > scaling.max_pixels:
        steps = [math.floor(side / math.sqrt(pixels / scaling.max_pixels) / step) for side in size]
    elif rounded < scaling.min_pixels:
        steps = [math.ceil(side * math.sqrt(scaling.min_pixels / pixels) / step) for side in size]
    return max(steps[0], 1) * step, max(steps[1], 1) * step


def _patches(frames: list[Any], size: tuple[int, int], tower: TowerConfig, scaling: Scaling) -> torch.Tensor:
    """Returns `[time, rows, columns, values]`, where patches that merge into one token are adjacent."""
    from PIL import Image

    depth, merge, patch = tower.temporal_patch_size, tower.spatial_merge_size, tower.patch_size
    resized = [np.asarray(frame.resize(size, Image.Resampling.BICUBIC)) for frame in frames]
    values = torch.from_numpy(np.stack(_padded(resized, depth))).float()
    values.div_(255).sub_(torch.tensor(scaling.mean)).div_(torch.tensor(scaling.std))
    rows, columns = size[1] // patch, size[0] // patch
    blocks = values.view(-1, depth, rows // merge, merge, patch, columns // merge, merge, patch, 3)
    return blocks.permute(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(len(blocks), rows, columns, -1)


def _padded(items: list[Any], multiple: int) -> list[Any]:
    return items + items[-1:] * (-len(items) % multiple)


def _image(image: Any, config: VisionConfig) -> tuple[torch.Tensor, list[str]]:
    picture, step = _picture(image), config.tower.patch_size * config.tower.spatial_merge_size
    size = _fitted(picture.size, 1, step, config.image)
    return _patches([picture], size, config.tower, config.image), [""]


def _video(video: Any, config: VisionConfig) -> tuple[torch.Tensor, list[str]]:
    """Returns the patches and time stamps of a video, using all of its frames.

    `video` is a sequence of frames, or later hosts' `VideoData`, which says when each frame was taken.
    """
    given, metadata = getattr(video, "frames", video), getattr(video, "metadata", None) or {}
    is_frames = isinstance(given, Sequence | np.ndarray | torch.Tensor) and len(given)
    frames = [_picture(frame) for frame in (given if is_frames else [None])]
    depth, step = config.tower.temporal_patch_size, config.tower.patch_size * config.tower.spatial_merge_size
    indices, rate = metadata.get("frames_indices"), metadata.get("fps")
    if indices is None or len(indices) != len(frames) or not rate:
        indices, rate = range(len(frames)), _DEFAULT_FRAME_RATE
    times = _padded([index / rate for index in indices], depth)
    size = _fitted(frames[0].size, len(times), step, config.video)
    stamps = [f"<{(times[i] + times[i + depth - 1]) / 2:.1f} seconds>" for i in range(0, len(times), depth)]
    return _patches(frames, size, config.tower, config.video), stamps


def with_limits(config: VisionConfig, limits: Mapping[str, Any]) -> VisionConfig:
    """Apply a request's `mm_processor_kwargs`."""
    for key, value in limits.items():
        if key not in ("min_pixels", "max_pixels") or type(value) is not int or value < 1:
            fix = "pass only min_pixels and max_pixels, as whole numbers"
            raise _invalid(f"mm_processor_kwargs has {key}={value!r:.40}", fix)
    return replace(config, image=replace(config.image, **limits), video=replace(config.video, **limits))


def _positions(length: int, rows: torch.Tensor, frames: list[tuple[int, int]]) -> torch.Tensor:
    """Returns the mRoPE positions, `[3, length]`.

    Text advances all three axes together. A frame's tokens share a time, and spread over height and width.
    """
    positions, placed, delta = torch.arange(length).repeat(3, 1), 0, 0
    for height, width in frames:
        first, count = int(rows[placed]), height * width
        grid = torch.cartesian_prod(torch.arange(1), torch.arange(height), torch.arange(width))
        positions[:, first : first + count] = grid.T + first + delta
        positions[:, first + count :] += max(height, width) - count
        placed, delta = placed + count, delta + max(height, width) - count
    return positions


def _in_order(pieces: list[str], media: Mapping[str, Any]) -> dict[str, Iterator[Any]]:
    if unknown := sorted(set(media) - set(PLACEHOLDERS)):
        raise _invalid(f"Qwen3.5 takes no {unknown[0]}", "send text, images and video only")
    queues = {}
    for kind, placeholder in PLACEHOLDERS.items():
        items = media.get(kind, [])
        items = items if isinstance(items, list | tuple) else [items]
        if (places := pieces.count(placeholder)) != len(items):
            message = f"the prompt has {places} {kind} placeholders, and the request {len(items)} {kind}s"
            raise _invalid(message, f"write {placeholder} once for each")
        queues[kind] = iter(items)
    return queues


def prepare_prompt(
    text: str, media: Mapping[str, Any], config: VisionConfig, encode: Callable[[str], list[int]]
) -> MediaPrompt:
    """`media` has lists under `image` and `video`, not both empty, and `text` a placeholder for each item."""
    pieces, merge = _ANY_PLACEHOLDER.split(text), config.tower.spatial_merge_size
    queues, items, frames = _in_order(pieces, media), [], []
    for index in range(1, len(pieces), 2):
        kind = "image" if pieces[index] == PLACEHOLDERS["image"] else "video"
        patches, stamps = (_image if kind == "image" else _video)(next(queues[kind]), config)
        frame = (patches.shape[1] // merge, patches.shape[2] // merge)
        placeholder = VISION_START + PADS[kind] * math.prod(frame) + VISION_END
        pieces[index] = "".join(stamp + placeholder for stamp in stamps)
        items.append(patches)
        frames += [frame] * len(stamps)
    token_ids = list(encode("".join(pieces)))
    pads = torch.tensor([config.image_token_id, config.video_token_id])
    rows = torch.isin(torch.tensor(token_ids), pads).nonzero().flatten()
    if len(rows) != (needed := sum(map(math.prod, frames))):
        fix = f"remove stray {PADS['image']} from the text, don't truncate it, and use the model's tokenizer"
        raise _invalid(f"the prompt has {len(rows)} image tokens where its images need {needed}", fix)
    return MediaPrompt(
        token_ids,
        _positions(len(token_ids), rows, frames),
        rows,
        torch.cat([patches.flatten(0, 2) for patches in items]),
        torch.tensor([patches.shape[:3] for patches in items]),
    )


def continued(positions: torch.Tensor, length: int) -> torch.Tensor:
    """Extends `[..., tokens]` positions to `length`, if need be, for the text that follows."""
    known = positions.shape[-1]
    first = int(positions.max()) + 1 if known else 0
    more = torch.arange(first, first + max(length - known, 0), dtype=positions.dtype, device=positions.device)
    return torch.cat([positions, more.expand(*positions.shape[:-1], -1)], dim=-1)
