"""The GGUF files that `serve` has converted, one for each checkpoint folder."""

import shutil
from pathlib import Path

from ... import __version__
from ...checkpoint import Checkpoint
from ...checkpoint.cache import cache_home, digest
from ...checkpoint.files import folder_stamp
from ...findings import Severity, log, logger, printable

_FILE = "model.gguf"
_LAYOUT = 1
"""Raise it when the converter writes other bytes for the same checkpoint."""


def cached_gguf(checkpoint: Checkpoint, *, vision: bool) -> Path:
    """Converts on the first call, and again when a file of the checkpoint has changed."""
    folder = checkpoint.folder.resolve()
    home = cache_home("gguf", folder)
    file = home / digest((__version__, _LAYOUT, folder_stamp(folder), checkpoint.raw_config, vision)) / _FILE
    if file.is_file() and (not vision or any(file.parent.glob("mmproj-*"))):
        return file
    from .convert import convert_to_gguf

    logger.info("converting to GGUF, once, in %s", printable(str(home)))
    for outdated in home.glob("*"):
        if (outdated / _FILE).is_file():  # one without it may be another server's, being written
            shutil.rmtree(outdated, ignore_errors=True)
    findings = convert_to_gguf(checkpoint, file, text_only=not vision)
    log(f for f in findings if f.severity is not Severity.NOTE or f.code == "gguf-rounded")
    return file
