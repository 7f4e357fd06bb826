"""Tensors as views of their memory-mapped shards: reading copies nothing."""

import threading
from pathlib import Path

import torch

from ..checkpoint.files import first_line
from ..checkpoint.shards import valid_scale
from ..findings import refusal
from ..formats import TensorInfo

DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
}


class Reader:
    def __init__(self) -> None:
        self._files: dict[Path, torch.Tensor] = {}
        self._lock = threading.Lock()

    def _bytes(self, file: Path) -> torch.Tensor:
        with self._lock:
            if file not in self._files:
                try:
                    # A private mapping: writing to a tensor never reaches the file.
                    self._files[file] = torch.from_file(
                        str(file), shared=False, size=file.stat().st_size, dtype=torch.uint8, device="cpu"
                    )
                except (OSError, RuntimeError) as cause:
                    fix = "check that the file is still there and readable"
                    raise refusal("file-unreadable", first_line(cause), fix, file) from cause
            return self._files[file]

    def read(self, tensor: TensorInfo) -> torch.Tensor:
        data = self._bytes(tensor.file)[tensor.offset : tensor.offset + tensor.nbytes]
        dtype = DTYPES[tensor.dtype]
        if tensor.offset % dtype.itemsize:  # the format allows this, though few writers do it
            data = data.clone()
        return data.view(dtype).view(tensor.shape)

    def scalar(self, tensor: TensorInfo) -> float:
        return valid_scale(tensor, self.read(tensor).item())
