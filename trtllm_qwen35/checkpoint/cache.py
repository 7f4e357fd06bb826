"""The folder in which `serve` keeps what it derives from a checkpoint."""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def cache_folder(kind: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "trtllm-qwen35", kind)


def cache_home(kind: str, checkpoint_folder: Path) -> Path:
    return cache_folder(kind) / f"{checkpoint_folder.name[:64]}-{digest(checkpoint_folder)}"


@contextlib.contextmanager
def locked(home: Path) -> Iterator[None]:
    """Servers that start together wait here for the one that writes."""
    home.mkdir(parents=True, exist_ok=True)
    with (home / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
