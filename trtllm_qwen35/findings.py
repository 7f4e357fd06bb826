"""What we tell users: a stable code, the fact, the place and the fix."""

import logging
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from .changes import Change

Fix = str | Change | Sequence[Change]


class Severity(str, Enum):
    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"


@dataclass(frozen=True)
class Finding:
    severity: Severity
    code: str
    message: str
    fix: str = ""
    place: str = ""
    forceable: bool = False
    """An error that `TRTLLM_QWEN35_FORCE=1` may pass."""
    changes: tuple[Change, ...] = field(default=(), compare=False, repr=False)
    """The fixes as changes, each of which mends it, with the mildest first."""

    def moved(self, old: str, new: str) -> "Finding":
        """Returns the finding with the path `old` spelled `new`."""
        message, fix, place = (text.replace(old, new) for text in (self.message, self.fix, self.place))
        changes = tuple(replace(change, text=change.text.replace(old, new)) for change in self.changes)
        return replace(self, message=message, fix=fix, place=place, changes=changes)

    def with_changes(self, changes: Iterable[Change]) -> "Finding":
        changes = tuple(changes)[:3]
        return replace(self, fix="; or ".join(change.text for change in changes) or self.fix, changes=changes)

    def __str__(self) -> str:
        lines = [f"{self.severity.value}[{self.code}]: {self.message}"]
        if self.place:
            lines[0] += f" ({self.place})"
        if self.fix:
            lines.append(f"  fix: {self.fix}")
        if self.forceable:
            lines.append("  to go on regardless: TRTLLM_QWEN35_FORCE=1")
        return "\n".join(printable(line).replace("\n", "\\n") for line in lines)


def _finding(
    severity: Severity, code: str, message: str, fix: Fix, place: object, forceable: bool
) -> Finding:
    if isinstance(fix, str):
        return Finding(severity, code, message, fix, str(place), forceable)
    changes = [fix] if isinstance(fix, Change) else fix
    return Finding(severity, code, message, "", str(place), forceable).with_changes(changes)


def error(code: str, message: str, fix: Fix, place: object = "", *, forceable: bool = False) -> Finding:
    return _finding(Severity.ERROR, code, message, fix, place, forceable)


def warning(code: str, message: str, fix: Fix = "", place: object = "") -> Finding:
    return _finding(Severity.WARNING, code, message, fix, place, False)


def note(code: str, message: str, fix: Fix = "", place: object = "") -> Finding:
    return _finding(Severity.NOTE, code, message, fix, place, False)


class Qwen35Error(RuntimeError):
    """A refusal. `findings` holds each cause with its fix.

    It is no ValueError or OSError, because TensorRT-LLM's front end swallows those.
    """

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.args

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))


def refusal(code: str, message: str, fix: str, place: object = "") -> Qwen35Error:
    return Qwen35Error(error(code, message, fix, place))


def stop_on_errors(findings: Iterable[Finding], *, force: bool) -> None:
    errors = [f for f in findings if f.severity is Severity.ERROR and not (force and f.forceable)]
    if errors:
        raise Qwen35Error(*errors)


class _StandardError(logging.Handler):
    """Prints what the application's own logging would drop: a load must say what it changes."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(f"[trtllm-qwen35] {self.format(record)}", file=sys.stderr, flush=True)


logger = logging.getLogger("trtllm_qwen35")
logger.addHandler(_StandardError())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def log(findings: Iterable[Finding]) -> None:
    for finding in findings:
        logger.log(logging.INFO if finding.severity is Severity.NOTE else logging.WARNING, "%s", finding)


def _is_harmless(character: str) -> bool:
    """Names have all kinds of spaces and joiners in them, and a path in a fix must work when pasted."""
    return (
        character.isprintable() or character in "\n\t\u200c\u200d" or unicodedata.category(character) == "Zs"
    )


def printable(text: str) -> str:
    """Escape control characters: text from files must not drive a terminal."""
    return "".join(c if _is_harmless(c) else repr(c)[1:-1] for c in text)


def size(count: float) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >= 2**power:
            return f"{count / 2**power:.1f} {unit}"
    return f"{count:.0f} bytes"


def first_few(names: Sequence[str], limit: int = 4) -> str:
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
