"""The interface of a format's decoder."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ...checkpoint.shards import invalid_scales
from ...formats import Linear, TensorInfo
from ..reader import Reader

Encoded = dict[str, torch.Tensor]
"""A linear's tensors, validated and still packed. They may be moved to any device."""

CPU_CHUNK_ELEMENTS = 1 << 19  # temporaries of this size stay in a core's cache
GPU_CHUNK_ELEMENTS = 1 << 24  # On a GPU, the number of launches is what costs.


class PackedRows(NamedTuple):
    """A quantized weight whose tensors each have a row for every output, whoever wrote it.

    Such rows can be fused, reordered and divided among ranks without decoding them.
    """

    codes: torch.Tensor
    """The codes as uint8, with the first column in the lowest bits. Integers are offset: 8 is INT4's zero."""
    scales: torch.Tensor | None = None
    """`[rows, groups]`, without the scale of the whole tensor."""
    zeros: torch.Tensor | None = None
    """uint8 `[rows, groups]`, offset as the codes are."""


class Codec(ABC):
    """Decodes one format, to the same values that the format's own quantizer gives."""

    @abstractmethod
    def read(self, linear: Linear, reader: Reader) -> Encoded: ...

    @abstractmethod
    def decode(self, linear: Linear, tensors: Encoded, dtype: torch.dtype, rows: slice) -> torch.Tensor:
        """Decodes rows of the weight on the tensors' device. `rows` starts at a multiple of 128."""

    def packed_rows(self, linear: Linear, tensors: Encoded) -> PackedRows:
        """Returns the weight as `PackedRows`. Only a format that Humming runs needs this."""
        raise NotImplementedError


class Float32Codec(Codec):
    """A codec for formats that decode through float32, a few rows at a time."""

    @abstractmethod
    def decode_chunk(self, linear: Linear, tensors: Encoded, rows: slice) -> torch.Tensor: ...

    def decode(self, linear: Linear, tensors: Encoded, dtype: torch.dtype, rows: slice) -> torch.Tensor:
        device = tensors["weight"].device
        result = torch.empty(rows.stop - rows.start, linear.columns, dtype=dtype, device=device)
        elements = CPU_CHUNK_ELEMENTS if device.type == "cpu" else GPU_CHUNK_ELEMENTS
        for run in chunks(len(result), linear.columns, 128, elements):
            chunk = slice(rows.start + run.start, rows.start + run.stop)
            result[run] = self.decode_chunk(linear, tensors, chunk)
        return result


def chunks(rows: int, columns: int, multiple: int, elements: int) -> Iterator[slice]:
    step = max(elements // max(columns, 1) // multiple, 1) * multiple
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def require_valid_scale(stored: TensorInfo, valid: torch.Tensor) -> None:
    if not valid.all():
        raise invalid_scales(stored)
