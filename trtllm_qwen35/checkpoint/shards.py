"""Safetensors headers: where each tensor's bytes are."""

import contextlib
import os
import re
import struct
from collections.abc import Mapping
from itertools import accumulate, repeat
from operator import attrgetter, itemgetter, sub
from pathlib import Path
from typing import Any

from pydantic_core import from_json  # quicker than `json`

from ..findings import Qwen35Error, first_few, refusal
from ..formats.stored import ITEM_BYTES, TensorInfo
from .files import first_line, lfs_pointer, read_json
from .names import Extra, canonical, extra_kind

INDEX = "model.safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
LARGEST_SCALE = 65504
"""With a larger scale, weights overflow float16. No trained model comes near it."""
_LARGE_INDEX_BYTES = 4 << 20
_SAVED_FORMAT = re.compile(rb'"__metadata__"\s*:\s*\{[^{}]*"format"\s*:\s*"(\w+)"')
_AGAIN = "download or export the checkpoint again"


def read_scalar(tensor: TensorInfo) -> float:
    """The value of a one-element scale, which must be positive and must not overflow."""
    data = tensor.leading_bytes()
    if tensor.dtype == "BF16":
        data = b"\0\0" + data
    (value,) = struct.unpack("<e" if tensor.dtype == "F16" else "<f", data)
    return valid_scale(tensor, value)


def is_unwritten(tensor: TensorInfo) -> bool:
    """Whether it is all zeros, in a sparse file that takes far less space than its size."""
    with tensor.file.open("rb", buffering=0) as file:
        stat = os.fstat(file.fileno())
        is_sparse = 1024 * stat.st_blocks < stat.st_size
        return is_sparse and not any(os.pread(file.fileno(), tensor.nbytes, tensor.offset))


def valid_scale(tensor: TensorInfo, value: float) -> float:
    factor = 1 / value if value and tensor.name.endswith("global_scale") else value  # stored as a divisor
    if not 0 < factor <= LARGEST_SCALE:
        fix = "calibrate and export the model again"
        raise refusal("scale-invalid", f"the scale {tensor.name} is {value}", fix, tensor.file)
    return value


def invalid_scales(tensor: TensorInfo) -> Qwen35Error:
    message = f"the scale {tensor.name} has negative, overflowing or non-finite values"
    return refusal("scale-invalid", message, "calibrate and export the model again", tensor.file)


def _damaged(file: Path, what: str) -> Qwen35Error:
    return refusal("shard-damaged", f"{file.name} {what}", _AGAIN, file)


def _read_header(file: Path) -> tuple[Any, int, int]:
    """The parsed header, where the data starts, and the file's size."""
    try:
        with file.open("rb") as stream:
            total, start = os.fstat(stream.fileno()).st_size, stream.read(8)
            if start == b"version ":
                raise lfs_pointer(file)
            length = int.from_bytes(start, "little")
            if not 2 <= length <= min(total - 8, MAX_HEADER_BYTES):
                raise _damaged(file, f"is cut short or is no safetensors file ({total} bytes)")
            return from_json(stream.read(length)), 8 + length, total
    except OSError as cause:
        raise refusal("file-unreadable", first_line(cause), "check the file's permissions", file) from cause
    except (ValueError, RecursionError) as cause:
        raise _damaged(file, f"has a header that is not JSON: {first_line(cause)}") from cause


def saved_format(file: Path) -> str:
    """Returns the framework that a shard's own metadata names, such as `pt`. Writers put that first."""
    with contextlib.suppress(OSError), file.open("rb") as stream:
        if found := _SAVED_FORMAT.search(stream.read(1 << 16)):
            return found[1].decode()
    return ""


def _size_of(dtype: str, shape: tuple[int, ...], limit: int) -> int:
    nbytes = ITEM_BYTES[dtype]
    for length in shape:
        if type(length) is not int or length < 0 or nbytes > limit:
            raise ValueError
        nbytes *= length
    return nbytes


def _described(file: Path, header: dict[str, Any], data_start: int, total: int) -> list[TensorInfo]:
    """A large export has 370,000 tensors, so this works on whole columns, with no loop in Python."""
    entries = list(header.values())
    kinds = list(
        zip(map(itemgetter("dtype"), entries), map(tuple, map(itemgetter("shape"), entries)), strict=True)
    )
    known = {kind: (*kind, _size_of(*kind, total)) for kind in set(kinds)}
    dtypes, shapes, sizes = zip(*map(known.__getitem__, kinds), strict=True)
    begins, ends = zip(*map(itemgetter("data_offsets"), entries), strict=True)
    if set(map(type, begins)) != {int} or tuple(map(sub, ends, begins)) != sizes:
        raise ValueError
    offsets = map(data_start.__add__, begins)
    rows = zip(header, repeat(file), dtypes, shapes, offsets, sizes)
    return list(map(tuple.__new__, repeat(TensorInfo), rows))


def parse_header(file: Path, header: Any, data_start: int, total: int) -> list[TensorInfo]:
    """The tensors of a header, which must cover the file's data exactly once."""
    if not isinstance(header, dict):
        raise _damaged(file, "has a header that lists no tensors")
    header.pop("__metadata__", None)
    try:
        tensors = _described(file, header, data_start, total) if header else []
    except (KeyError, TypeError, ValueError):
        for name, entry in header.items():  # Go through the entries again, to name the one at fault.
            try:
                _described(file, {name: entry}, data_start, total)
            except (KeyError, TypeError, ValueError):
                raise _damaged(file, f"describes {name} wrongly: {entry!s:.200}") from None
        raise
    ordered = sorted(tensors, key=attrgetter("offset", "nbytes"))
    *starts, end = accumulate(map(attrgetter("nbytes"), ordered), initial=data_start)
    if starts != list(map(attrgetter("offset"), ordered)):
        tensor = next(tensor for tensor, start in zip(ordered, starts, strict=True) if tensor.offset != start)
        raise _damaged(file, f"has a gap or an overlap at {tensor.name}")
    if end != total:
        raise _damaged(file, f"has {total} bytes, and its header describes {end}")
    return tensors


def _numbered_series(folder: Path) -> list[Path]:
    """Returns the folder's safetensors files if they are exactly shards 1 to N of N, or else none."""
    files = sorted(folder.glob("*.safetensors"))
    endings = (f"-{number:05}-of-{len(files):05}.safetensors" for number in range(1, len(files) + 1))
    return files if all(map(str.endswith, map(str, files), endings)) and all(map(Path.is_file, files)) else []


def _indexed_shards(index: Path) -> list[str]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not files or set(map(type, files.values())) != {str}:
        raise refusal("index-invalid", f"{INDEX} has no map of tensor names to files", _AGAIN, index)
    names = sorted(set(files.values()))
    for name in names:
        if os.path.isabs(name) or ".." in Path(name).parts or "\0" in name:
            raise refusal("index-invalid", f"{INDEX} points outside the folder, at {name}", _AGAIN, index)
    return names


def find_shards(folder: Path) -> list[Path]:
    """The weight files. Other safetensors files are not the model's."""
    single = folder / "model.safetensors"
    if (folder / INDEX).is_file():
        # A large index takes as long to parse as the headers, and adds nothing to a complete numbered series.
        if (folder / INDEX).stat().st_size > _LARGE_INDEX_BYTES and (series := _numbered_series(folder)):
            return series
        names = _indexed_shards(folder / INDEX)
        missing = [name for name in names if not os.path.isfile(folder / name)]
        # Saving one file over a sharded checkpoint leaves the old index behind.
        if missing and single.is_file():
            return [single]
        if missing:
            message = f"{len(missing)} of {len(names)} shards are missing: {first_few(missing)}"
            raise refusal("shard-missing", message, _AGAIN, folder)
        # Transformers would load one of the two, and the host would load both.
        if single.is_file() and single.name not in names:
            message = (
                f"the folder has both {single.name} and a whole set of shards, which may be different models"
            )
            fix = f"remove {single.name}, or the shards with {INDEX}"
            raise refusal("index-invalid", message, fix, folder)
        return [folder / name for name in names]
    if single.is_file():
        return [single]
    found = sorted(file for file in folder.glob("*.safetensors") if file.is_file())
    if not found:
        fix = "download the weights; save .bin or .pt files as safetensors, since pickles are never opened"
        raise refusal("shard-missing", "the folder has no safetensors file", fix, folder)
    return [file for file in found if file.name.startswith("model")] or found


def unlisted_files(folder: Path, shards: list[Path]) -> list[Path]:
    return [file for file in sorted(set(folder.glob("*.safetensors")) - set(shards)) if file.is_file()]


def tensors_in(file: Path, sizes: Mapping[Path, int] | None = None) -> list[TensorInfo]:
    header, data_start, total = _read_header(file)
    return parse_header(file, header, data_start, (sizes or {}).get(file, total))


def _unlisted_mtp_head(files: list[Path], sizes: Mapping[Path, int] | None) -> list[TensorInfo]:
    """Transformers drops the head when it saves, so quantizers put it back in a file that no index lists."""
    for file in files:
        with contextlib.suppress(Qwen35Error):  # such a file may be anything
            tensors = tensors_in(file, sizes)
            if tensors and all(extra_kind(canonical(tensor.name)) is Extra.MTP for tensor in tensors):
                return tensors
    return []


def read_headers(folder: Path, sizes: Mapping[Path, int] | None = None) -> list[TensorInfo]:
    """`sizes` gives the true size of files of which only the header is here."""
    shards, tensors = find_shards(folder), []
    for file in shards:
        tensors += tensors_in(file, sizes)
    if (others := unlisted_files(folder, shards)) and not any("mtp." in tensor.name for tensor in tensors):
        tensors += _unlisted_mtp_head(others, sizes)
    return tensors
