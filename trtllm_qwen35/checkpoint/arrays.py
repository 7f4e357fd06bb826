"""Stored tensors as NumPy arrays over their memory-mapped shards, for work that needs no torch."""

import functools
import mmap
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ..findings import refusal
from ..formats import Linear, TensorInfo
from .files import first_line
from .shards import LARGEST_SCALE, invalid_scales, valid_scale

_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "I32": "<u4", "I8": "i1", "U8": "u1", "F8_E4M3": "u1"}
_FP8_NAN = 0x7F


class Arrays:
    def __init__(self) -> None:
        self._mapped = functools.cache(self._map)

    @staticmethod
    def _map(file: Path) -> mmap.mmap:
        try:
            with file.open("rb") as stream:
                return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as cause:
            fix = "check that the file is still there and readable"
            raise refusal("file-unreadable", first_line(cause), fix, file) from cause

    def raw(self, tensor: TensorInfo) -> np.ndarray:
        """Returns a tensor as it is stored. BF16 and FP8, which NumPy lacks, come as their bits."""
        return np.ndarray(tensor.shape, _DTYPES[tensor.dtype], self._mapped(tensor.file), tensor.offset)

    def floats(self, tensor: TensorInfo) -> np.ndarray:
        values = self.raw(tensor)
        if tensor.dtype == "BF16":
            return np.asarray(values.astype(np.uint32) << np.uint32(16)).view(np.float32)
        return values.astype(np.float32)


def require_valid_scales(linears: Iterable[Linear], arrays: Arrays) -> None:
    """Refuses invalid scales, which a conversion would otherwise copy although every load refuses them."""
    for linear in linears:
        for scalar in filter(None, (linear.tensor_scale, linear.input_scale)):
            valid_scale(scalar, arrays.floats(scalar).item())
        if (stored := linear.weight_scale) is None or stored is linear.tensor_scale:
            continue
        if stored.dtype == "F8_E4M3":
            valid = arrays.raw(stored).max() < _FP8_NAN  # larger bytes are negative
        else:
            scales = arrays.floats(stored)
            lowest = -LARGEST_SCALE if linear.format.number_type == "int" else 0
            valid = lowest <= scales.min() and scales.max() <= LARGEST_SCALE
        if not valid:
            raise invalid_scales(stored)
