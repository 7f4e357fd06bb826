"""Reads and decodes a linear of any format, through that format's codec."""

from collections.abc import Iterator

import torch

from ... import formats
from ...formats import Format, Linear, QuantizedEmbedding, TensorInfo
from ..reader import DTYPES, Reader
from .codec import GPU_CHUNK_ELEMENTS, Codec, Encoded, PackedRows, chunks
from .fp8 import Fp8BlockCodec, Fp8ChannelCodec, Fp8TensorCodec
from .int4 import Int4Codec
from .int8 import Int8Codec
from .nvfp4 import Nvfp4Codec
from .plain import PlainCodec

CODECS: dict[Format, Codec] = {
    formats.PLAIN: PlainCodec(),
    formats.FP8_TENSOR: Fp8TensorCodec(),
    formats.FP8_CHANNEL: Fp8ChannelCodec(),
    formats.FP8_BLOCK: Fp8BlockCodec(),
    formats.NVFP4: Nvfp4Codec(),
    formats.INT4: Int4Codec(),
    formats.INT8: Int8Codec(),
}


def row_chunks(linear: Linear, elements: int = GPU_CHUNK_ELEMENTS) -> Iterator[slice]:
    """Yields the chunks of rows that `decode` takes, each with about this many weights."""
    return chunks(linear.rows, linear.columns, 128, elements)


def encoded(linear: Linear, reader: Reader) -> Encoded:
    """Returns the validated, still packed tensors that `decode` needs."""
    tensors = CODECS[linear.format].read(linear, reader)
    if linear.tensor_scale:
        overall = linear.factor(reader.scalar(linear.tensor_scale))
        tensors["overall"] = torch.tensor(overall, dtype=torch.float32, device="cpu")
    if linear.pre_quant_scale:
        tensors["smoothing"] = reader.read(linear.pre_quant_scale).float()
    return tensors


def decode(linear: Linear, tensors: Encoded, dtype: torch.dtype, rows: slice) -> torch.Tensor:
    """Decodes rows of the weight on the tensors' device. `rows` starts at a multiple of 128."""
    codec = CODECS[linear.format]
    if "smoothing" in tensors:  # AWQ multiplies the input by this, which is a factor on each column
        return (codec.decode(linear, tensors, torch.float32, rows) * tensors["smoothing"]).to(dtype)
    return codec.decode(linear, tensors, dtype, rows)


def dequantize(linear: Linear, reader: Reader, dtype: torch.dtype) -> torch.Tensor:
    """The `[rows, columns]` weight. One that is stored in `dtype` is not copied."""
    return decode(linear, encoded(linear, reader), dtype, slice(0, linear.rows))


def packed_rows(linear: Linear, reader: Reader) -> PackedRows:
    codec = CODECS[linear.format]
    return codec.packed_rows(linear, codec.read(linear, reader))


def read_plain(tensor: TensorInfo, reader: Reader) -> torch.Tensor:
    """Reads one of a checkpoint's plain tensors. A quantized embedding is decoded."""
    if isinstance(tensor, QuantizedEmbedding):
        return dequantize(tensor.linear, reader, DTYPES[tensor.dtype])
    return reader.read(tensor)
