"""Unquantized weights. One that is stored in the wanted dtype is not copied."""

import torch

from ...formats import Linear
from ..reader import Reader
from .codec import Codec, Encoded


class PlainCodec(Codec):
    def read(self, linear: Linear, reader: Reader) -> Encoded:
        return {"weight": reader.read(linear.weight)}

    def decode(self, linear: Linear, tensors: Encoded, dtype: torch.dtype, rows: slice) -> torch.Tensor:
        return tensors["weight"][rows].to(dtype)
