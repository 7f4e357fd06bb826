"""A tensor on disk."""

import os
from pathlib import Path
from typing import NamedTuple

ITEM_BYTES = {
    "F64": 8, "I64": 8, "U64": 8, "F32": 4, "I32": 4, "U32": 4, "F16": 2, "BF16": 2, "I16": 2, "U16": 2,
    "F8_E4M3": 1, "F8_E5M2": 1, "F8_E8M0": 1, "I8": 1, "U8": 1, "BOOL": 1, "C64": 8,
    "F8_E4M3FNUZ": 1, "F8_E5M2FNUZ": 1,
}  # fmt: skip
FLOATS = ("BF16", "F16", "F32")


class TensorInfo(NamedTuple):
    """Where a tensor is on disk. It is a tuple, because a large MoE export has 370,000 of them."""

    name: str
    file: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int

    def rows(self, start: int, count: int) -> "TensorInfo":
        """Consecutive rows, counting through all leading axes."""
        width = self.shape[-1] * ITEM_BYTES[self.dtype]
        shape = (count, self.shape[-1])
        return TensorInfo(self.name, self.file, self.dtype, shape, self.offset + start * width, count * width)

    def leading_bytes(self, limit: int = 1 << 20) -> bytes:
        """Reads the tensor's first bytes without torch, for the few values that planning needs."""
        with self.file.open("rb", buffering=0) as file:
            return os.pread(file.fileno(), min(self.nbytes, limit), self.offset)

    @property
    def is_scalar(self) -> bool:
        return self.dtype in FLOATS and self.nbytes == ITEM_BYTES[self.dtype]

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype} {list(self.shape)})"
