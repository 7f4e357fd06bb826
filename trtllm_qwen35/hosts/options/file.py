"""An options file, with the line of every key."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ...checkpoint.files import first_line
from ...findings import Finding, Qwen35Error, error, refusal, warning
from .values import Key

MAX_BYTES = 1 << 20
MAX_TOKENS = 10_000
MAX_NODES = 200_000
MAX_DEPTH = 40


@dataclass(frozen=True)
class OptionsFile:
    name: str = ""
    values: dict[str, Any] = field(default_factory=dict)
    lines: dict[Key, int] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()

    def place(self, *key: str) -> str:
        return f"{self.name}:{self.lines[key]}" if key in self.lines else ""

    def get(self, *key: str) -> Any:
        value: Any = self.values
        for part in key:
            value = value.get(part) if isinstance(value, dict) else None
        return value


def _unreadable(message: str, fix: str, place: str) -> Qwen35Error:
    return refusal("options-unreadable", message, fix, place)


def _keys(root: yaml.Node, name: str) -> Iterator[tuple[Key, int]]:
    """Yields each key with its line. It expands aliases as a loader will, and raises if that is too much."""
    pending: list[tuple[Key, int, yaml.Node]] = [((), 0, root)]
    count = 0
    while pending:
        path, depth, node = pending.pop()
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        count += len(children)
        if count > MAX_NODES or depth > MAX_DEPTH:
            message = f"the file expands to more than {MAX_NODES} values or {MAX_DEPTH} levels"
            raise _unreadable(message, "remove the aliases or nesting that cause this", name)
        for position, child in enumerate(children):
            if isinstance(node, yaml.SequenceNode):
                pending.append(((*path, str(position)), depth + 1, child))
            elif not isinstance(child[0], yaml.ScalarNode):
                raise _unreadable("a key is a list or a map", "write keys as plain words", name)
            else:
                yield (*path, child[0].value), child[0].start_mark.line + 1
                pending.append(((*path, child[0].value), depth + 1, child[1]))


def parse_options(text: str, name: str) -> OptionsFile:
    lines: dict[Key, int] = {}
    findings = []
    try:
        if next(itertools.islice(yaml.scan(text, yaml.SafeLoader), MAX_TOKENS, None), None):
            message = "the file has thousands of values, as no options file does"
            raise _unreadable(message, "check the path", name)
        starts = [e for e in yaml.parse(text, yaml.SafeLoader) if isinstance(e, yaml.DocumentStartEvent)]
        if len(starts) > 1:
            message = "`---` starts a second YAML document here, and TensorRT-LLM takes only one"
            place = f"{name}:{starts[1].start_mark.line + 1}"
            raise _unreadable(message, "remove the `---`, and write each option once", place)
        root = yaml.compose(text, yaml.SafeLoader)
        for key, line in _keys(root, name) if root else ():
            if key in lines and key[-1] != "<<":
                message = f"{'.'.join(key)} is also set on line {lines[key]}, and the host uses only the last"
                findings.append(warning("option-repeated", message, "merge the two", f"{name}:{line}"))
            lines[key] = line
        values = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError, ValueError) as cause:
        mark = getattr(cause, "problem_mark", None)
        problem = getattr(cause, "problem", None) or first_line(cause)
        fix = "indent with spaces, not tabs" if re.search(r"'\\t'", problem) else "correct it"
        place = f"{name}:{mark.line + 1}" if mark else name
        raise _unreadable(f"this is not valid YAML: {problem}", fix, place) from None
    except (AttributeError, LookupError):  # PyYAML raises these for values such as `!!bool maybe`.
        raise _unreadable("a value does not fit its `!!` tag", "remove the tag", name) from None
    if not isinstance(values, dict | None):
        raise _unreadable("the file is not a map of options", "write one `key: value` a line", name)
    if values is None:
        message = "the file has no options, and most TensorRT-LLM releases crash on that"
        findings.append(error("options-empty", message, "write {} in it, or leave out --config", name))
    return OptionsFile(name, values or {}, lines, tuple(findings))


def read_options(path: Path) -> OptionsFile:
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as cause:
        message = f"the options file can't be read: {cause.strerror}"
        raise _unreadable(message, "check the path", str(path)) from None
    if len(data) > MAX_BYTES:
        raise _unreadable("the options file is larger than 1 MiB", "check the path", str(path))
    try:
        return parse_options(data.decode("utf-8-sig"), str(path))
    except UnicodeDecodeError:
        message = "the file is not UTF-8, which is all that TensorRT-LLM reads"
        raise _unreadable(message, "save it as UTF-8", str(path)) from None
