"""FP8 with a scale for the tensor, for each row, or for each block."""

import torch

from ...checkpoint.shards import LARGEST_SCALE
from ...formats import Linear
from ...formats.fp8 import BLOCK, blocks
from ..reader import Reader
from .codec import Encoded, Float32Codec, PackedRows, require_valid_scale


def _read_scale(linear: Linear, reader: Reader) -> torch.Tensor:
    assert linear.weight_scale is not None
    scale = reader.read(linear.weight_scale).float()
    require_valid_scale(linear.weight_scale, (scale >= 0) & (scale <= LARGEST_SCALE))
    return scale


class Fp8TensorCodec(Float32Codec):
    def read(self, linear: Linear, reader: Reader) -> Encoded:
        return {"weight": reader.read(linear.weight)}

    def decode_chunk(self, linear: Linear, tensors: Encoded, rows: slice) -> torch.Tensor:
        return tensors["weight"][rows].float().mul_(tensors["overall"])

    def packed_rows(self, linear: Linear, tensors: Encoded) -> PackedRows:
        return PackedRows(tensors["weight"].view(torch.uint8))


class Fp8ChannelCodec(Float32Codec):
    def read(self, linear: Linear, reader: Reader) -> Encoded:
        return {"weight": reader.read(linear.weight), "scale": _read_scale(linear, reader).flatten()}

    def decode_chunk(self, linear: Linear, tensors: Encoded, rows: slice) -> torch.Tensor:
        return tensors["weight"][rows].float().mul_(tensors["scale"][rows, None])

    def packed_rows(self, linear: Linear, tensors: Encoded) -> PackedRows:
        return PackedRows(tensors["weight"].view(torch.uint8), tensors["scale"][:, None])


class Fp8BlockCodec(Float32Codec):
    def read(self, linear: Linear, reader: Reader) -> Encoded:
        scale = _read_scale(linear, reader).reshape(blocks(linear.rows), blocks(linear.columns))
        return {"weight": reader.read(linear.weight), "scale": scale}

    def decode_chunk(self, linear: Linear, tensors: Encoded, rows: slice) -> torch.Tensor:
        values = tensors["weight"][rows].float()
        scale = tensors["scale"][rows.start // BLOCK : blocks(rows.stop)].repeat_interleave(BLOCK, 1)
        return values.mul_(scale.repeat_interleave(BLOCK, 0)[: len(values), : linear.columns])

    def packed_rows(self, linear: Linear, tensors: Encoded) -> PackedRows:
        scales = tensors["scale"].repeat_interleave(BLOCK, 0)[: linear.rows]
        return PackedRows(tensors["weight"].view(torch.uint8), scales)
