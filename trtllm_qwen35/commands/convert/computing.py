"""The bytes of an entry that is no plain copy, a few rows at a time."""

from collections.abc import Iterator

import torch

from ...findings import refusal
from ...formats import Linear
from ...weights.codecs import decode, encoded, read_plain, row_chunks
from ...weights.lora import merged_rows
from ...weights.reader import DTYPES, Reader
from .entries import Action, Entry

_RUN_ELEMENTS = 1 << 23


def _runs(entry: Entry, reader: Reader) -> Iterator[torch.Tensor]:
    source, dtype = entry.source, DTYPES[entry.dtype]
    if isinstance(source, Linear) and entry.update:
        return merged_rows(source, entry.update, reader, dtype)
    if isinstance(source, Linear):
        tensors = encoded(source, reader)
        return (decode(source, tensors, dtype, rows) for rows in row_chunks(source, _RUN_ELEMENTS))
    if entry.action is Action.INVERT:
        return iter([torch.tensor([1 / reader.scalar(source)], dtype=dtype)])
    return (run.to(dtype) for run in read_plain(source, reader).flatten().split(_RUN_ELEMENTS))


def computed(entry: Entry, reader: Reader) -> Iterator[memoryview]:
    for run in _runs(entry, reader):
        if run.numel() == 0:
            continue
        if run.dtype is torch.float16 and not torch.stack(run.aminmax()).isfinite().all():
            message = f"{entry.name} has values beyond float16's 65504, or that are not finite"
            raise refusal("float16-overflow", message, "use --to bf16")
        yield run.contiguous().flatten().view(torch.uint8).numpy().data
