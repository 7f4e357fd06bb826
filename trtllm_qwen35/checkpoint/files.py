"""Finding a checkpoint's folder and reading its JSON files."""

import contextlib
import gc
import json
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..findings import Finding, Qwen35Error, error, refusal, size

Json = dict[str, Any]

MAX_JSON_BYTES = 100 << 20
_MAX_INDEX_BYTES = 512 << 20
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_FILES = ["*.json", "*.jinja", "*.txt", "*.safetensors", "*.md", "LICENSE*", "NOTICE*"]
EXAMPLE_MODEL = Path(__file__).parent.parent / "example_model"


def is_hub_id(source: str | os.PathLike[str]) -> bool:
    """`owner/name`, unless it reads as a mistyped path under a folder that exists."""
    return (
        isinstance(source, str) and bool(_HUB_ID.fullmatch(source)) and not os.path.isdir(Path(source).parent)
    )


def not_safetensors(gguf: object) -> Qwen35Error:
    fix = "serve it with llama.cpp, or pass the safetensors checkpoint that it was made from"
    return refusal("model-unsupported", "this is a GGUF model, which TensorRT-LLM does not read", fix, gguf)


def not_on_the_hub(name: object, cause: Exception) -> Qwen35Error:
    message = f"there is no such folder, and the Hub did not provide it: {first_line(cause)}"
    return refusal("checkpoint-not-found", message, "check the name; for a private model, set HF_TOKEN", name)


def find_folder(source: str | os.PathLike[str], revision: str | None = None) -> Path:
    """The folder that `source` names. A Hub id is downloaded, or taken from the Hub cache."""
    path = Path(os.path.expanduser(source))
    try:
        os.listdir(path)
        os.stat(f"{path}/.")  # which takes the right to enter it
        return path.absolute()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        pass
    except OSError as cause:
        raise unreadable(cause) from cause
    if path.suffix.lower() == ".gguf":
        raise not_safetensors(path)
    if path.is_file():
        fix = f"pass the folder that holds config.json and the weights: {shlex.quote(str(path.parent))}"
        raise refusal("checkpoint-not-found", "this is a file, and a checkpoint is a folder", fix, path)
    fix = "pass a checkpoint folder, or a Hub id such as Qwen/Qwen3.5-9B"
    if not is_hub_id(source):
        raise refusal("checkpoint-not-found", "there is no such folder", fix, path)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(str(source), revision=revision, allow_patterns=_HUB_FILES))
    except Exception as cause:  # the Hub client's errors differ by release and share no base
        raise not_on_the_hub(source, cause) from cause


def local_folder(source: object, revision: str | None = None) -> Path | None:
    """The folder that `source` names, if it is on this machine already. Never downloads."""
    if not isinstance(source, str | os.PathLike):
        return None
    if os.path.isdir(source):
        return Path(source).absolute()
    if not is_hub_id(source):
        return None
    from huggingface_hub import try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(str(source), "config.json", revision=revision)
    except ValueError:  # not a valid id after all
        return None
    return Path(cached).parent if isinstance(cached, str) else None


def first_line(cause: BaseException) -> str:
    return (str(cause).strip() or type(cause).__name__).splitlines()[0]


def folder_stamp(folder: Path) -> tuple[tuple[str, int, int, int], ...]:
    """Changes when a file in the folder does."""
    stats = [(file.name, file.stat()) for file in sorted(folder.iterdir()) if file.is_file()]
    return tuple((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats)


def lfs_pointer(file: Path) -> Qwen35Error:
    message = f"{file.name} is a Git LFS pointer, not the file itself"
    return refusal("lfs-pointer", message, "run `git lfs pull` in the checkpoint's folder", file)


def unreadable(cause: OSError) -> Qwen35Error:
    fix = "check the path and its permissions"
    return refusal(
        "file-unreadable", cause.strerror or first_line(cause), fix, f"{cause.filename or ''!s:.300}"
    )


def wrong_encoding(path: Path, what: str) -> Finding:
    return error("file-encoding", f"{path.name} {what}", "save it as UTF-8 without a byte-order mark", path)


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """Large JSON makes millions of small objects and no cycles; collecting would double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def read_json(path: Path) -> Json:
    """A JSON object in UTF-8."""
    fix = "download or export this file again"
    try:
        if not path.is_file():
            raise refusal("file-unreadable", f"{path.name} is missing or is no ordinary JSON file", fix, path)
        if (count := path.stat().st_size) > (_MAX_INDEX_BYTES if "index" in path.name else MAX_JSON_BYTES):
            raise refusal(
                "file-unreadable", f"{path.name} has {size(count)}, which no real one has", fix, path
            )
        text = path.read_text(encoding="utf-8-sig")
        if text.startswith("version https://git-lfs"):
            raise lfs_pointer(path)
        value = json.loads(text)
    except OSError as cause:
        raise refusal("file-unreadable", first_line(cause), "check the file's permissions", path) from cause
    except UnicodeDecodeError as cause:
        raise Qwen35Error(wrong_encoding(path, "is not UTF-8")) from cause
    except (ValueError, RecursionError) as cause:
        message = f"{path.name} is not valid JSON: {first_line(cause)}"
        raise refusal("file-unreadable", message, f"correct it, or {fix}", path) from cause
    if not isinstance(value, dict):
        raise refusal("file-unreadable", f"{path.name} does not hold a JSON object", fix, path)
    return value


def read_optional_json(path: Path) -> Json:
    return read_json(path) if os.path.lexists(path) else {}


def download_config(model: Any, revision: str | None) -> None:
    """Fetches a Hub model's config.json, which says whether the model is ours."""
    if is_hub_id(model) and local_folder(model, revision) is None:
        from huggingface_hub import hf_hub_download

        with contextlib.suppress(Exception):  # The host is about to ask too, and will report it.
            hf_hub_download(model, "config.json", revision=revision)
