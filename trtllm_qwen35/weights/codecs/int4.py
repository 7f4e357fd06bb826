"""Each quantizer's packing of 4-bit integers, undone: a weight is `(value - zero point) * scale`.

Values and zero points come out as int8 from -8 to 7, with a row for each output.
"""

import torch

from ...formats import Linear, Quantizer
from ...formats.integers import AWQ_ORDER, zero_point_offset
from .integers import IntegerCodec


def _nibbles(words: torch.Tensor) -> torch.Tensor:
    """Unpacks 4-bit values along the last axis, lowest nibble first. They are stored with 8 added."""
    pairs = words.contiguous().flatten().view(torch.uint8).to(torch.int16)
    return ((pairs | pairs << 4) & 0x0F0F).view(torch.int8).view(len(words), -1) - 8


def _awq(words: torch.Tensor) -> torch.Tensor:
    return _nibbles(words).unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1).T


def values(linear: Linear, weight: torch.Tensor, rows: slice) -> torch.Tensor:
    """`rows` starts at a multiple of 8."""
    if linear.quantizer is Quantizer.MODELOPT:
        # Two's complement, with an even row in the low nibble: arithmetic shifts extend the sign.
        pairs = weight[rows.start // 2 : rows.stop // 2].view(torch.int8)
        return torch.stack((pairs << 4 >> 4, pairs >> 4), dim=1).flatten(0, 1)
    if linear.quantizer is Quantizer.AWQ:
        return _awq(weight[:, rows.start // 8 : -(-rows.stop // 8)])[: rows.stop - rows.start]
    words = weight[:, rows].T if linear.quantizer is Quantizer.GPTQ else weight[rows]
    return _nibbles(words)[:, : linear.columns]


class Int4Codec(IntegerCodec):
    def values(self, linear: Linear, weight: torch.Tensor, rows: slice) -> torch.Tensor:
        return values(linear, weight, rows)

    def zero_points(self, linear: Linear, stored: torch.Tensor) -> torch.Tensor:
        if linear.quantizer is Quantizer.AWQ:
            return _awq(stored)[: linear.rows]
        # compressed-tensors has the groups on the other axis.
        words = stored + zero_point_offset(linear) if linear.quantizer is Quantizer.GPTQ else stored.T
        return _nibbles(words).T[: linear.rows]
