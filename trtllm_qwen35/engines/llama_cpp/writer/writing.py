"""Streams tensors into a GGUF file. The library writes only the header, as it wants tensors in memory."""

import math
import os
import struct
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType, GGUFWriter

from ....findings import refusal
from .tensor import Tensor

_MAGIC = b"GGUF"
_MOST_THREADS = 4


class Writer(GGUFWriter):
    """Packs the vocabulary's arrays whole. Item by item, they take as long as a 2B model's weights."""

    def _pack_val(
        self, val: Any, vtype: GGUFValueType, add_vtype: bool, sub_type: GGUFValueType | None = None
    ) -> bytes:
        if sub_type is GGUFValueType.STRING:
            texts = list(map(str.encode, val))
            pieces = [b""] * (2 * len(texts))
            pieces[0::2], pieces[1::2] = map(cache(struct.Struct("<Q").pack), map(len, texts)), texts
            items = b"".join(pieces)
        elif sub_type is GGUFValueType.INT32:
            items = np.array(val, "<i4").tobytes()
        else:
            return super()._pack_val(val, vtype, add_vtype, sub_type)
        return struct.pack("<IIQ", vtype, sub_type, len(val)) + items


def padded(count: int) -> int:
    return GGUFWriter.ggml_pad(count, GGUF_DEFAULT_ALIGNMENT)


def _write_header(writer: GGUFWriter, tensors: Sequence[Tensor], file: Path) -> None:
    for tensor in tensors:
        kind = GGMLQuantizationType[tensor.kind.name]
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.nbytes, kind)
    try:
        writer.write_header_to_file(file)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def _offsets(header_bytes: int, tensors: Sequence[Tensor]) -> list[int]:
    """Returns where each tensor starts, and then where the file ends."""
    return list(accumulate((padded(tensor.nbytes) for tensor in tensors), initial=padded(header_bytes)))


def is_written(writer: GGUFWriter, tensors: Sequence[Tensor], file: Path) -> bool:
    """Returns whether `file` holds exactly the header and the tensors that `write_gguf` would write."""
    with tempfile.NamedTemporaryFile(prefix="trtllm-qwen35-") as scratch:
        _write_header(writer, tensors, Path(scratch.name))
        header = scratch.read()
    *offsets, end = _offsets(len(header), tensors)
    with file.open("rb") as stream:
        if file.stat().st_size != end or stream.read(len(header)) != header:
            return False
        for tensor, offset in zip(tensors, offsets, strict=True):
            stream.seek(offset)
            if any(stream.read(run.nbytes) != run.tobytes() for run in tensor.runs()):
                return False
    return True


def write_gguf(
    writer: GGUFWriter, tensors: Sequence[Tensor], file: Path, progress: Callable[[int], object]
) -> None:
    """`writer` has the settings. Until the file is whole it lacks its magic, so nothing loads it."""
    _write_header(writer, tensors, file)
    *offsets, end = _offsets(file.stat().st_size, tensors)

    def write(tensor: Tensor, offset: int) -> None:
        for run in tensor.runs():
            rest = run.data.cast("B")
            while rest:
                count = os.pwrite(stream.fileno(), rest, offset)
                rest, offset = rest[count:], offset + count
            progress(run.nbytes)
        if not math.isfinite(tensor.rounding.relative):
            message = f"{tensor.name} has values that are not finite, or scales beyond float16's 65504"
            raise refusal("float16-overflow", message, "calibrate and export the model again")

    with file.open("r+b", buffering=0) as stream:
        stream.write(bytes(len(_MAGIC)))
        stream.truncate(end)
        if hasattr(os, "posix_fallocate"):  # writes into reserved space are faster
            os.posix_fallocate(stream.fileno(), 0, end)
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
        try:
            list(pool.map(write, tensors, offsets))
        finally:
            pool.shutdown(cancel_futures=True)
        os.pwrite(stream.fileno(), _MAGIC, 0)
