"""Streams entries into safetensors files. The library itself wants a whole shard in memory."""

import contextlib
import errno
import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ...checkpoint.files import Json
from ...findings import refusal
from ...formats import ITEM_BYTES, TensorInfo
from .entries import Action, Entry

SHARD_BYTES = 5 * 10**9
_STEP_BYTES = 64 << 20
_NO_KERNEL_COPY = (errno.EXDEV, errno.ENOSYS, errno.EINVAL, errno.EOPNOTSUPP, errno.EPERM)

Progress = Callable[[int], object]


@dataclass(frozen=True)
class Shard:
    name: str
    header: bytes
    entries: tuple[Entry, ...]

    @property
    def data_bytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries)


def _shard(name: str, entries: list[Entry]) -> Shard:
    # Wide types first, as the library does, so that each tensor is aligned.
    ordered = sorted(entries, key=lambda entry: -ITEM_BYTES[entry.dtype])
    header: Json = {"__metadata__": {"format": "pt"}}
    end = 0
    for entry in ordered:
        begin, end = end, end + entry.nbytes
        header[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": (begin, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return Shard(name, len(text).to_bytes(8, "little") + text, tuple(ordered))


def plan_shards(entries: Iterable[Entry]) -> list[Shard]:
    """A module's tensors stay in one file, because some loaders decode file by file."""
    groups: list[list[Entry]] = [[]]
    filled, module = 0, ""
    for entry in entries:
        previous, module = module, entry.name.rpartition(".")[0]
        if filled and module != previous and filled + entry.nbytes > SHARD_BYTES:
            groups.append([])
            filled = 0
        groups[-1].append(entry)
        filled += entry.nbytes
    if len(groups) == 1:
        return [_shard("model.safetensors", groups[0])]
    return [_shard(f"model-{i:05}-of-{len(groups):05}.safetensors", g) for i, g in enumerate(groups, 1)]


def index_of(shards: list[Shard]) -> Json:
    files = {entry.name: shard.name for shard in shards for entry in shard.entries}
    total = sum(shard.data_bytes for shard in shards)
    return {"metadata": {"total_size": total}, "weight_map": dict(sorted(files.items()))}


def _write(target: int, data: bytes | memoryview) -> int:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(target, rest) :]
    return len(data)


def _copy_some(source: int, target: int, offset: int, count: int) -> int:
    if hasattr(os, "copy_file_range"):
        try:
            if copied := os.copy_file_range(source, target, count, offset):
                return copied
        except OSError as cause:
            if cause.errno not in _NO_KERNEL_COPY:
                raise
    return _write(target, os.pread(source, min(count, 4 << 20), offset))


def _copy(source: int, target: int, tensor: TensorInfo, progress: Progress) -> None:
    offset, end = tensor.offset, tensor.offset + tensor.nbytes
    while offset < end:
        copied = _copy_some(source, target, offset, min(end - offset, _STEP_BYTES))
        if not copied:
            message = f"{tensor.file.name} became shorter while it was read"
            raise refusal("shard-damaged", message, "convert once nothing is writing to it", tensor.file)
        offset += copied
        progress(copied)


def _computer() -> Callable[[Entry], Iterator[memoryview]]:
    from ...weights.reader import Reader
    from .computing import computed

    return functools.partial(computed, reader=Reader())


def write_shard(shard: Shard, folder: Path, progress: Progress) -> None:
    with contextlib.ExitStack() as files:
        target = files.enter_context((folder / shard.name).open("xb", buffering=0)).fileno()
        opened = functools.cache(lambda file: files.enter_context(file.open("rb", buffering=0)).fileno())
        computer = functools.cache(_computer)
        _write(target, shard.header)
        for entry in shard.entries:
            if entry.action is Action.COPY and isinstance(entry.source, TensorInfo):
                _copy(opened(entry.source.file), target, entry.source, progress)
            else:
                for run in computer()(entry):
                    progress(_write(target, run))
