"""The output, which appears whole or not at all, even after a power cut."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..findings import Qwen35Error, refusal, size
from .cache import digest
from .files import first_line

PARTIAL = ".trtllm-qwen35-partial"
LAST_FILE = "config.json"
"""This file is written last, because no tool takes a folder without it for a checkpoint."""
_MOVING = ".moving"
_ELSEWHERE = "name a new or empty folder outside the checkpoint"
_LONGEST_STAGED_NAME = 200
"""The limit is in bytes. A longer name would leave no room for the suffix, so its digest is used."""
_FIXES: dict[int | None, str] = {
    errno.ENAMETOOLONG: "choose a shorter name",
    errno.EFBIG: "raise `ulimit -f`, or choose a file system that takes larger files",
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "free some space, or choose another disk"),
}


def _unwritable(out: Path, cause: OSError) -> Qwen35Error:
    fix = _FIXES.get(cause.errno, "check the path and its permissions, or choose another folder")
    return refusal("output-unwritable", f"the output was not written: {first_line(cause)}", fix, out)


@contextlib.contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP still end the process, but only after the block has cleaned up.

    An application's own handlers stay in place.
    """
    received: list[int] = []

    def unwind(number: int, _frame: object) -> None:
        if not received:  # A second signal must not interrupt the cleanup.
            received.append(number)
            raise SystemExit(128 + number)

    stops = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    fatal = [stop for stop in stops if signal.getsignal(stop) is signal.SIG_DFL]
    try:
        for stop in fatal:
            signal.signal(stop, unwind)
        yield
    finally:
        for stop in fatal:
            signal.signal(stop, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def _sync(*paths: Path) -> None:
    """Waits until the disk has each file's data, or each folder's entries."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as cause:
            if cause.errno != errno.EINVAL:  # Some network file systems can't sync a folder.
                raise
        finally:
            os.close(descriptor)


def _sync_tree(folder: Path) -> None:
    _sync(*(path for path in folder.rglob("*") if not path.is_symlink()), folder)


def _hidden_beside(out: Path) -> Path:
    name = out.name if len(os.fsencode(out.name)) <= _LONGEST_STAGED_NAME else digest(out.name)
    return out.with_name(f".{name}{PARTIAL}")


def _staging(out: Path) -> Path:
    """Returns the staging folder. An existing `out` may be a mount point, so it is filled, not replaced."""
    return out / PARTIAL if out.exists() else _hidden_beside(out)


def _fingerprint(path: Path) -> list[int]:
    stat = path.lstat()
    return [stat.st_size, stat.st_mtime_ns]


def _moved_already(staging: Path, folder: Path) -> list[str]:
    """Returns the files that a killed run had moved into `folder`, and that nobody has changed since."""
    try:
        listed = json.loads((staging / _MOVING).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return []
    return [name for name in os.listdir(folder) if listed.get(name) == _fingerprint(folder / name)]


def _move(staging: Path, folder: Path, last: str) -> None:
    """Moves the staged files one by one. A list of them lets the next run clean up after a killed one."""
    names = sorted(os.listdir(staging), key=last.__eq__)
    (staging / _MOVING).write_text(json.dumps({name: _fingerprint(staging / name) for name in names}))
    _sync_tree(staging)
    for name in names:
        if name == last:
            _sync(folder)
        (staging / name).rename(folder / name)
    _sync(folder)
    shutil.rmtree(staging)
    _sync(folder)  # If the list came back after a power cut, the next run would remove these files.


def _remove(path: Path) -> None:
    (shutil.rmtree if path.is_dir() and not path.is_symlink() else os.unlink)(path)


def _outside(source: Path, out: Path) -> Path:
    if (expanded := os.path.expanduser(out)).startswith("~"):
        raise refusal("output-invalid", f"{out.parts[0]} is no user's home folder", _ELSEWHERE, out)
    out, source = Path(os.path.realpath(expanded)), source.resolve()
    if out.is_relative_to(source) or source.is_relative_to(_staging(out)):
        message = "OUT is inside the checkpoint, which is never changed"
        raise refusal("output-invalid", message, _ELSEWHERE, out)
    return out


def check_destination(source: Path, out: Path) -> Path:
    """Returns `out` with its links resolved. Raises unless it is a new or empty folder outside `source`."""
    try:
        out = _outside(source, out)
        if os.path.lexists(out) and (
            not out.is_dir() or set(os.listdir(out)) - {PARTIAL, *_moved_already(out / PARTIAL, out)}
        ):
            raise refusal("output-invalid", "OUT exists and is no empty folder", _ELSEWHERE, out)
    except OSError as cause:
        raise _unwritable(out, cause) from cause
    return out


@contextlib.contextmanager
def _opened(staging: Path) -> Iterator[int]:
    """Makes the folder and its parents. Only an empty one is removed here, since another run may own it."""
    new_parents = [parent for parent in staging.parents if not parent.exists()]
    with unwinding_on_signals(), contextlib.ExitStack() as stack:
        try:
            staging.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(staging, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            _sync(*(parent.parent for parent in new_parents))
            yield descriptor
        except (KeyboardInterrupt, SystemExit):
            with contextlib.suppress(OSError):
                staging.rmdir()
            raise


@contextlib.contextmanager
def _claimed(staging: Path, out: Path, needed_bytes: int) -> Iterator[None]:
    """Locks the staging folder. A lock dies with its process, which tells a killed run from a live one."""
    with _opened(staging) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise refusal("output-invalid", "another convert is writing to OUT", _ELSEWHERE, out) from None
        except OSError:  # some network file systems have no locks
            if os.listdir(staging):
                message = f"another convert was or is writing to {staging}"
                raise refusal("output-invalid", message, "remove it, if none is running", out) from None
        try:
            for name in _moved_already(staging, staging.parent):
                _remove(staging.parent / name)
            for stale in staging.iterdir():
                _remove(stale)
            if (free := shutil.disk_usage(staging).free) < needed_bytes:
                message = f"the output needs {size(needed_bytes)}, and {size(free)} are free"
                raise refusal("disk-full", message, "free some space, or choose another disk", out)
            yield
        except BaseException:
            for name in _moved_already(staging, staging.parent):
                _remove(staging.parent / name)
            shutil.rmtree(staging, ignore_errors=True)
            raise


@contextlib.contextmanager
def staged(out: Path, needed_bytes: int) -> Iterator[Path]:
    """A hidden folder to fill, with `LAST_FILE` last. Its files become `out` if all goes well."""
    try:
        staging = _staging(out)
        with _claimed(staging, out, needed_bytes):
            yield staging
            if staging.parent != out:
                _sync_tree(staging)
                staging.rename(out)  # fails if another has filled `out` meanwhile
                _sync(out.parent)
                return
            if os.listdir(out) != [PARTIAL]:
                raise refusal("output-invalid", "something else wrote to OUT meanwhile", _ELSEWHERE, out)
            _move(staging, out, LAST_FILE)
    except OSError as cause:
        raise _unwritable(out, cause) from cause


def _refuse_taken(files: Iterable[Path]) -> None:
    for file in files:
        with contextlib.suppress(FileNotFoundError):
            file.lstat()  # A name that is too long fails here, before the conversion.
            raise refusal("output-invalid", f"{file.name} exists", "remove it, or choose another name", file)


@contextlib.contextmanager
def staged_files(source: Path, out: Path, beside: Sequence[str], needed_bytes: int) -> Iterator[Path]:
    """A hidden folder in which to write the file `out`, and those that go `beside` it."""
    try:
        out = _outside(source, out)
        staging, files = _hidden_beside(out), [out, *map(out.with_name, beside)]
        with _claimed(staging, out, needed_bytes):
            _refuse_taken(files)
            yield staging
            _refuse_taken(files)
            _move(staging, out.parent, out.name)
    except OSError as cause:
        raise _unwritable(out, cause) from cause


def projector_name(gguf: Path) -> str:
    """Returns the name of the vision tower's file, which lies beside the model's."""
    return f"mmproj-{gguf.name}"
