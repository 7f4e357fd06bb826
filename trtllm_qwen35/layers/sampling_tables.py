"""What the sampler and its fused kernels share."""

from typing import NamedTuple

from torch import Tensor


class Tables(NamedTuple):
    """What the sampler keeps of each reply, with a row for each slot."""

    settings: Tensor
    """The temperature, `top_k`, `top_p`, `min_p`, and the repetition, presence and frequency penalties."""
    seeds: Tensor
    lengths: Tensor
    bias: Tensor
    counts: Tensor
    """How often the reply has each token."""
    in_prompt: Tensor
