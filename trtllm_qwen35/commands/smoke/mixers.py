"""The arithmetic that looks along a sequence. Tensors are float32 `[heads, tokens, size]`."""

import math

import torch
import torch.nn.functional as F

from ...checkpoint.config import TextConfig

_CHUNK = 64


def rotate(config: TextConfig, x: torch.Tensor) -> torch.Tensor:
    """Rotary positions. For text, mRoPE is plain RoPE."""
    width = int(config.head_dim * config.partial_rotary_factor)
    frequencies, gain = 1 / config.rope_theta ** (torch.arange(0, width, 2) / width), 1.0
    if yarn := dict(config.yarn):

        def pair_with(turns: float) -> float:
            wavelength = yarn["original_max_position_embeddings"] / (2 * math.pi * turns)
            return width * math.log(wavelength) / (2 * math.log(config.rope_theta))

        low = max(math.floor(pair_with(yarn.get("beta_fast", 32))), 0)
        high = min(math.ceil(pair_with(yarn.get("beta_slow", 1))), width - 1)
        stretched = ((torch.arange(width // 2) - low) / (high - low or 0.001)).clamp(0, 1)
        frequencies = torch.lerp(frequencies, frequencies / yarn["factor"], stretched)
        gain += 0.1 * math.log(max(yarn["factor"], 1))
    angles = torch.arange(x.shape[1])[:, None] * frequencies
    cos, sin = gain * angles.cos(), gain * angles.sin()
    first, second, rest = x.tensor_split((width // 2, width), dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin, rest), dim=-1)


def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    key, value = (x.repeat_interleave(len(query) // len(x), dim=0) for x in (key, value))
    return F.scaled_dot_product_attention(query[None], key[None], value[None], is_causal=True)[0]


def convolve(x: torch.Tensor, taps: torch.Tensor) -> torch.Tensor:
    """A causal depthwise convolution. `x` is `[tokens, channels]`, and `taps` is `[width, channels]`."""
    result = x * taps[-1]
    for delay in range(1, len(taps)):
        result[delay:].addcmul_(x[:-delay], taps[-1 - delay])
    return result


def delta_rule(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, beta: torch.Tensor, log_decay: torch.Tensor
) -> torch.Tensor:
    """The gated delta rule, a chunk of tokens at a time. `beta` and `log_decay` have size 1."""
    query, key = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (query, key))
    query, key = (x.repeat_interleave(len(value) // len(x), dim=0) for x in (query, key))
    state, outputs = torch.zeros(len(value), key.shape[-1], value.shape[-1]), []
    chunks = (x.split(_CHUNK, dim=1) for x in (query, key, value, beta, log_decay))
    for q, k, v, b, g in zip(*chunks, strict=True):
        g = g.cumsum(dim=1)
        between = _decay(g - g.mT).tril()  # from an earlier token of the chunk to a later one
        target = b * (v - _decay(g) * (k @ state))
        update = torch.linalg.solve_triangular(
            b * (k @ k.mT) * between, target, upper=False, unitriangular=True
        )
        outputs.append(_decay(g) * (q @ state) + (q @ k.mT * between) @ update)
        state = _decay(g[:, -1:]) * state + (k * _decay(g[:, -1:] - g)).mT @ update
    return torch.cat(outputs, dim=1) / math.sqrt(key.shape[-1])


def _decay(logarithm: torch.Tensor) -> torch.Tensor:
    return logarithm.clamp(-40, 0).exp()  # anything smaller changes nothing, and denormals are slow
