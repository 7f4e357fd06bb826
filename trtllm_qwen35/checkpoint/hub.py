"""A Hub model's small files and safetensors headers, without its weights."""

import contextlib
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

from ..findings import Qwen35Error
from .checkpoint import Checkpoint, read_checkpoint
from .files import MAX_JSON_BYTES, Json, local_folder, not_on_the_hub
from .identify import read_qwen3_5_config
from .shards import INDEX, MAX_HEADER_BYTES, find_shards, unlisted_files

_READ = (
    "config.json", "generation_config.json", "hf_quant_config.json", "adapter_config.json", INDEX,
    "tokenizer_config.json", "chat_template.jinja", "chat_template.json",
    "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json",
)  # fmt: skip
_FIRST_READ = 1 << 16  # most dense models' headers fit, which saves a second request
_TIMEOUT = 30
_MOST_UNLISTED = 4  # one of them may hold the MTP head


class _Repository:
    def __init__(self, name: str, revision: str | None) -> None:
        from huggingface_hub import HfApi

        self.name = name
        info = HfApi().model_info(name, revision=revision, files_metadata=True, timeout=_TIMEOUT)
        self.commit = info.sha  # Every file then comes from the same commit.
        self.sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}

    def start_of(self, file: str, count: int) -> bytes:
        """Returns a file's first bytes. It streams, so a mirror that ignores the range can't send it all."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        url = hf_hub_url(self.name, file, revision=self.commit)
        session: Any = get_session()
        headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}"}
        is_httpx = callable(session.stream)  # huggingface_hub has used requests, then httpx
        request = session.stream if is_httpx else session.request
        options = {} if is_httpx else {"stream": True}
        data = bytearray()
        with request("GET", url, headers=headers, timeout=_TIMEOUT, **options) as response:
            response.raise_for_status()
            for piece in (response.iter_bytes if is_httpx else response.iter_content)(_FIRST_READ):
                data += piece
                if len(data) >= count:
                    break
        return bytes(data[:count])

    def header_of(self, file: str) -> bytes:
        start = self.start_of(file, _FIRST_READ)
        end = 8 + int.from_bytes(start[:8], "little")
        if end <= len(start):
            return start[:end]
        return self.start_of(file, end) if end <= min(self.sizes[file], MAX_HEADER_BYTES) else start


def _copy_headers(repository: _Repository, folder: Path, overrides: Json | None) -> Checkpoint:
    # Empty files stand for the rest, so that the folder is judged as a downloaded one would be.
    for name in repository.sizes:
        path = PurePosixPath(name)
        if not path.is_absolute() and ".." not in path.parts:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            small = name in _READ and 0 < repository.sizes[name] <= MAX_JSON_BYTES
            (folder / name).write_bytes(repository.start_of(name, repository.sizes[name]) if small else b"")
    read_qwen3_5_config(folder)  # another kind of model is refused before its headers are fetched
    files = find_shards(folder)
    files += unlisted_files(folder, files)[:_MOST_UNLISTED]
    shards = {file: file.relative_to(folder).as_posix() for file in files}
    with ThreadPoolExecutor(8) as pool:
        for file, header in zip(shards, pool.map(repository.header_of, shards.values()), strict=True):
            file.write_bytes(header)
    return read_checkpoint(folder, overrides, {file: repository.sizes[name] for file, name in shards.items()})


@contextlib.contextmanager
def open_headers(name: str, revision: str | None, overrides: Json | None) -> Iterator[Checkpoint]:
    """The checkpoint, in a temporary folder whose shards hold only their headers."""
    with tempfile.TemporaryDirectory(prefix="trtllm-qwen35-") as scratch:
        try:
            checkpoint = _copy_headers(_Repository(name, revision), Path(scratch), overrides)
        except Qwen35Error as refused:
            raise Qwen35Error(*(finding.moved(scratch, name) for finding in refused.findings)) from None
        except Exception as cause:  # the Hub client's errors differ by release and share no base
            cached = local_folder(name, revision)  # This serves, for example, when we are offline.
            if cached is None:
                raise not_on_the_hub(name, cause) from cause
            try:
                checkpoint = read_checkpoint(cached, overrides)
            except Qwen35Error as partial:
                raise Qwen35Error(*not_on_the_hub(name, cause).findings, *partial.findings) from cause
        yield checkpoint
