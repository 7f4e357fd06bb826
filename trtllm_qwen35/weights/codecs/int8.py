"""8-bit integers: signed bytes, or four to a word with 128 added."""

import torch

from ...formats import Linear, Quantizer
from ...formats.integers import zero_point_offset
from .integers import IntegerCodec, for_each_row


def _bytes(words: torch.Tensor) -> torch.Tensor:
    return (words.contiguous().flatten().view(torch.uint8) ^ 128).view(torch.int8).view(len(words), -1)


class Int8Codec(IntegerCodec):
    def values(self, linear: Linear, weight: torch.Tensor, rows: slice) -> torch.Tensor:
        if weight.dtype is torch.int8:
            return weight[rows]
        words = weight[:, rows].T if linear.quantizer is Quantizer.GPTQ else weight[rows]
        return _bytes(words)[:, : linear.columns]

    def zero_points(self, linear: Linear, stored: torch.Tensor) -> torch.Tensor:
        if stored.dtype is torch.int8:
            return for_each_row(linear, stored)
        words = stored + zero_point_offset(linear) if linear.quantizer is Quantizer.GPTQ else stored.T
        return _bytes(words).T[: linear.rows]
