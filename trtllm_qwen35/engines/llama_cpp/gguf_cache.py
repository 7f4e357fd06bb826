"""The GGUF files that `serve` has converted. A checkpoint has a text-only entry and one with vision."""

import contextlib
import hashlib
import os
import shutil
from pathlib import Path

from ...checkpoint import Checkpoint
from ...checkpoint.cache import cache_home, digest, locked
from ...checkpoint.destination import projector_name
from ...checkpoint.files import folder_stamp
from ...findings import Severity, log, logger, printable

_FILE = "model.gguf"
_SEAL = "seal"
"""This file has a digest of the entry's checkpoint, and a fingerprint of its files when they were sound."""
_FORMAT = ("0.1.0", 1)
"""These begin every stored key. Raise the number when the converter writes other bytes for a checkpoint."""
_SAMPLES, _SAMPLE_BYTES = 64, 256 << 10


def _fingerprint(files: list[Path]) -> str:
    """Hashes the files' sizes and times, which any write changes, and samples that show bulk disk loss."""
    found = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            stat = os.fstat(stream.fileno())
            found.update(repr((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
            for offset in range(0, stat.st_size, max(stat.st_size // _SAMPLES, _SAMPLE_BYTES)):
                found.update(os.pread(stream.fileno(), _SAMPLE_BYTES, offset))
    return found.hexdigest()


def _read_seal(entry: Path) -> str:
    try:
        return (entry / _SEAL).read_text(errors="replace")
    except OSError:
        return ""


def _write_seal(entry: Path, seal: str) -> None:
    with contextlib.suppress(OSError):  # Without its seal, an entry is only slower to check.
        (entry / _SEAL).write_text(seal)


def _is_sound(checkpoint: Checkpoint, files: list[Path], source: str) -> bool:
    """Files that don't match their seal, or have none, are compared in full, and sealed if they are right."""
    model = files[0]
    try:
        if (seal := f"{source} {_fingerprint(files)}") == _read_seal(model.parent):
            return True
        from .convert import is_converted

        logger.info("comparing %s with the checkpoint", printable(str(model)))
        if not is_converted(checkpoint, model, text_only=len(files) == 1):
            return False
    except OSError:
        return False
    _write_seal(model.parent, seal)
    return True


def cached_gguf(checkpoint: Checkpoint, *, vision: bool) -> Path:
    """Converts on the first call, and again when the checkpoint has changed or a cached file is damaged."""
    folder = checkpoint.folder.resolve()
    home, state = cache_home("gguf", folder), (*_FORMAT, folder_stamp(folder))
    entries = {sees: home / digest((*state, checkpoint.raw_config, sees)) for sees in (False, True)}
    model, source = entries[vision] / _FILE, digest(state)
    files = [model, model.with_name(projector_name(model))] if vision else [model]
    if _is_sound(checkpoint, files, source):
        return model
    with locked(home):
        if _is_sound(checkpoint, files, source):  # Another server may have written it meanwhile.
            return model
        from .convert import convert_to_gguf

        if model.exists():
            logger.warning("the cached %s is damaged, and is made again", printable(str(model)))
        for entry in filter(Path.is_dir, list(home.iterdir())):
            is_current = entry in entries.values() or _read_seal(entry).startswith(source)
            if entry == model.parent or not is_current:
                shutil.rmtree(entry, ignore_errors=True)
        logger.info("converting to GGUF, once, in %s", printable(str(home)))
        findings = convert_to_gguf(checkpoint, model, text_only=not vision)
        _write_seal(model.parent, f"{source} {_fingerprint(files)}")
    log(f for f in findings if f.severity is not Severity.NOTE or f.code == "gguf-rounded")
    return model
