"""The folder in which `serve` keeps what it derives from a checkpoint."""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..findings import Qwen35Error, logger, printable, refusal

_ELSEWHERE = "set XDG_CACHE_HOME to a folder that you can write to, on a disk with enough free space"


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def cache_folder(kind: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "trtllm-qwen35", kind)


def cache_home(kind: str, checkpoint_folder: Path) -> Path:
    return cache_folder(kind) / f"{checkpoint_folder.name[:64]}-{digest(checkpoint_folder)}"


@contextlib.contextmanager
def locked(home: Path) -> Iterator[None]:
    """Locks a cache entry, so that servers which start together wait for the one that writes.

    A write that fails gets the fix of moving the cache.
    """
    try:
        home.mkdir(parents=True, exist_ok=True)
        lock = (home / ".lock").open("a")
    except OSError as cause:
        message = f"the cache can't be written: {cause.strerror}"
        raise refusal("output-unwritable", message, _ELSEWHERE, home) from cause
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            logger.info("waiting for another server, which is writing to %s", printable(str(home)))
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:  # Some network file systems have no locks. There, staging refuses a second writer.
            pass
        try:
            yield
        except Qwen35Error as refused:
            if refused.findings[0].code in ("disk-full", "output-unwritable"):
                raise Qwen35Error(replace(refused.findings[0], fix=_ELSEWHERE)) from None
            raise
