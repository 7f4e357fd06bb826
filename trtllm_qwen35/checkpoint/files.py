"""Finding a checkpoint's folder and reading its JSON files."""

import contextlib
import errno
import gc
import json
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..findings import Finding, Qwen35Error, error, log, refusal, size, warning

Json = dict[str, Any]

MAX_JSON_BYTES = 100 << 20
_MAX_INDEX_BYTES = 512 << 20
_BYTES_PER_ITEM = 12
"""Tiny items take far more memory than text, so a file's byte limit also limits its keys and values."""
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_FILES = ["*.json", "*.jinja", "*.txt", "*.safetensors", "*.md", "LICENSE*", "NOTICE*"]
EXAMPLE_MODEL = Path(__file__).parent.parent / "example_model"


def is_hub_id(source: str | os.PathLike[str]) -> bool:
    """Whether `source` is `owner/name`, and does not read as a mistyped path under a folder that exists."""
    has_the_form = isinstance(source, str) and bool(_HUB_ID.fullmatch(source))
    return has_the_form and not os.path.isdir(Path(source).parent)


def not_safetensors(gguf: object) -> Qwen35Error:
    fix = "serve it with llama.cpp, or pass the safetensors checkpoint that it was made from"
    return refusal("model-unsupported", "this is a GGUF model, which TensorRT-LLM does not read", fix, gguf)


def _causes(failure: BaseException | None) -> Iterator[BaseException]:
    while failure is not None:
        yield failure
        failure = failure.__cause__ or failure.__context__


def _hub_refusal(name: object, status: int, code: str) -> tuple[str, str]:
    """Returns the fact and the fix for an HTTP error. `code` is its X-Error-Code header."""
    token = "run `hf auth login` or set HF_TOKEN"
    if code == "GatedRepo":
        fix = f"accept its terms at https://huggingface.co/{name}, and then {token}"
        return "the Hub's model is gated, and you have no access to it", fix
    if status == 429:
        fix = "wait a few minutes and try again; the limit is higher once you have run `hf auth login`"
        return "the Hub is limiting the rate of your requests (HTTP 429)", fix
    if code == "RevisionNotFound":
        return "the Hub's model has no such revision", "name one of its branches, tags or commits"
    if status >= 500:
        return f"the Hub is failing (HTTP {status})", "try again later"
    if status == 403:
        return "the Hub denies access (HTTP 403)", "set HF_TOKEN to a token that may read this model"
    return f"the Hub did not provide it (HTTP {status})", f"check the name; for a private model, {token}"


def _hub_failure(name: object, failure: Exception) -> tuple[str, str]:
    """Returns the fact and the fix. The Hub's client wraps most failures in an error about its cache."""
    from huggingface_hub.errors import HFValidationError, OfflineModeIsEnabled

    for cause in _causes(failure):
        if isinstance(cause, OfflineModeIsEnabled):
            fix = "unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE, or pass the folder of a downloaded copy"
            return "offline mode is on while the Hub's cache lacks the model", fix
        if isinstance(cause, HFValidationError):
            return "this is no valid Hub id", "check the name"
        if (response := getattr(cause, "response", None)) is not None:
            return _hub_refusal(name, response.status_code, response.headers.get("X-Error-Code", ""))
        if isinstance(cause, OSError) and (cause.filename or cause.errno in (errno.ENOSPC, errno.EDQUOT)):
            fix = "set HF_HOME to a folder that you can write to, on a disk with enough free space"
            return f"the download can't be stored: {first_line(cause)}", fix
    fix = "check the connection, HTTPS_PROXY and HF_ENDPOINT, or pass the folder of a downloaded copy"
    return f"the Hub can't be reached: {first_line(cause)}", fix


def not_on_the_hub(name: object, cause: Exception) -> Qwen35Error:
    fact, fix = _hub_failure(name, cause)
    return refusal("checkpoint-not-found", f"there is no such folder, and {fact}", fix, name)


def find_folder(source: str | os.PathLike[str], revision: str | None = None) -> Path:
    """The folder that `source` names. A Hub id is downloaded, or taken from the Hub cache."""
    path = Path(os.path.expanduser(source))
    try:
        os.listdir(path)
        os.stat(f"{path}/.")  # This needs permission to enter the folder.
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
    from huggingface_hub import model_info, snapshot_download

    try:
        folder = Path(snapshot_download(str(source), revision=revision, allow_patterns=_HUB_FILES))
        if not any(folder.glob("*.safetensors")):
            # When the Hub fails, its client returns whatever is cached. Asking again raises the cause.
            model_info(str(source), revision=revision)
        return folder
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
    """Returns a value that changes whenever a file in the folder does."""
    stats = [(file.name, file.stat()) for file in sorted(folder.iterdir()) if file.is_file()]
    return tuple((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats)


def lfs_pointer(file: Path) -> Qwen35Error:
    message = f"{file.name} is a Git LFS pointer, not the file itself"
    return refusal("lfs-pointer", message, "run `git lfs pull` in the checkpoint's folder", file)


def unreadable(cause: OSError) -> Qwen35Error:
    fix = "check the path and its permissions"
    message = cause.strerror or first_line(cause)
    return refusal("file-unreadable", message, fix, f"{cause.filename or ''!s:.300}")


def wrong_encoding(path: Path, what: str) -> Finding:
    return error("file-encoding", f"{path.name} {what}", "save it as UTF-8 without a byte-order mark", path)


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """Pauses garbage collection, which would double the time to parse large JSON, and find no cycles."""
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
        limit = _MAX_INDEX_BYTES if "index" in path.name else MAX_JSON_BYTES
        if (count := path.stat().st_size) > limit:
            message = f"{path.name} has {size(count)}, which no real one has"
            raise refusal("file-unreadable", message, fix, path)
        text = path.read_text(encoding="utf-8-sig")
        if text.startswith("version https://git-lfs"):
            raise lfs_pointer(path)
        if count > (most := limit // _BYTES_PER_ITEM) and sum(map(text.count, "[{,:")) > most:
            message = f"{path.name} has more than {most:,} keys and values, which no real one has"
            raise refusal("file-unreadable", message, fix, path)
        value = json.loads(text)
    except MemoryError:
        message = f"{path.name} does not fit in memory"
        raise refusal("file-unreadable", message, f"free some memory, or {fix}", path) from None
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
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        try:
            hf_hub_download(model, "config.json", revision=revision)
        except Exception as cause:  # It may be another model, so the host decides whether to go on.
            if isinstance(cause, LocalEntryNotFoundError) or not isinstance(cause, EntryNotFoundError):
                log([warning("checkpoint-not-found", *_hub_failure(model, cause), model)])
