"""Rotary embeddings, with or without YaRN. For text, mRoPE is plain RoPE."""

import math

import torch

from ....checkpoint.config import TextConfig


def width(config: TextConfig) -> int:
    return int(config.head_dim * config.partial_rotary_factor)


def magnitude(config: TextConfig) -> float:
    return 1 + 0.1 * math.log(max(dict(config.yarn).get("factor", 1), 1))


def frequencies(config: TextConfig) -> torch.Tensor:
    """Returns a frequency for each rotated channel. The second half repeats the first."""
    size, yarn = width(config), dict(config.yarn)
    pairs = torch.arange(size // 2, dtype=torch.float32, device="cpu")
    result = 1 / config.rope_theta ** (2 * pairs / size)
    if yarn:

        def pair_that_turns(times: float) -> float:
            wavelength = yarn["original_max_position_embeddings"] / times
            return size / 2 * math.log(wavelength / (2 * math.pi), config.rope_theta)

        low = max(math.floor(pair_that_turns(yarn.get("beta_fast", 32))), 0)
        high = min(math.ceil(pair_that_turns(yarn.get("beta_slow", 1))), size - 1)
        slowed = ((pairs - low) / ((high - low) or 0.001)).clamp(0, 1)
        result = torch.lerp(result, result / yarn["factor"], slowed)
    return result.repeat(2)
