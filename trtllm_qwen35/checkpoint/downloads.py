"""Files that have the right name, and not the content that was to be downloaded."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ..findings import Finding, Qwen35Error, error
from .chat_template import find_template
from .checkpoint import Checkpoint
from .files import read_optional_json
from .layout import EMBEDDING, LM_HEAD
from .shards import is_unwritten
from .tokenizer_files import CONFIG

_PARSED_WHOLE_BYTES = 1 << 20
# These brackets close the merges, the model and the file.
_WHOLE_TOKENIZER = re.compile(rb"\]\s*\}\s*\}\s*$")
_TAIL_BYTES = 64 << 10
_PADDING_ROWS = 1024
"""A vocabulary may end with this many rows that stand for no token, and these may be zeros."""


def _tail(file: Path, count: int) -> bytes:
    with file.open("rb") as stream:
        stream.seek(-count, os.SEEK_END)
        return stream.read(count)


def broken_tokenizer_files(folder: Path, *, tokenizer: bool = True) -> Iterator[Finding]:
    """Parsing a large tokenizer.json would double `check`'s time, so one that ends well is trusted."""
    try:
        read_optional_json(folder / CONFIG)
        find_template(folder)
    except Qwen35Error as refused:
        yield from refused.findings
    file = folder / "tokenizer.json"
    if not tokenizer or not os.path.lexists(file):
        return
    large = file.is_file() and file.stat().st_size > _PARSED_WHOLE_BYTES
    try:
        ends_well = large and _WHOLE_TOKENIZER.search(_tail(file, 100))
        if not ends_well and "model" not in read_optional_json(file):
            yield error("file-unreadable", f"{file.name} holds no tokenizer", "download it again", file)
    except Qwen35Error as refused:
        yield from refused.findings


def is_skeleton(checkpoint: Checkpoint) -> bool:
    """Whether the shards are sparse files with headers and no weights.

    The gated norms multiply by their weights as stored, so no real model has zeros there.
    """
    norms = [t for name, t in checkpoint.tensors.plain.items() if name.endswith("linear_attn.norm.weight")]
    return bool(norms) and all(map(is_unwritten, norms))


def unfinished_shards(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Downloaders reserve a file's whole size first, so one that was stopped leaves zeros at the end."""
    head = checkpoint.tensors.linears.get(LM_HEAD)
    vocabularies = [checkpoint.tensors.plain[EMBEDDING], *(head.tensors if head else ())]
    for file in checkpoint.shards:
        size = file.stat().st_size
        count = min(_TAIL_BYTES, size // 8)
        for table in vocabularies:
            if table.file == file and len(table.shape) == 2 and table.offset + table.nbytes > size - count:
                padding = min(table.nbytes * _PADDING_ROWS // table.shape[0], table.nbytes // 2)
                count = min(count + padding, size)
        if count and not _tail(file, count).strip(b"\0") and not is_skeleton(checkpoint):
            message = f"{file.name} ends with zeros where weights should be: its download did not finish"
            yield error("shard-damaged", message, "delete it, and download it again", file, forceable=True)
