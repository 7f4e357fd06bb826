"""Splits a reply into its reasoning, its content and its tool calls, as its text arrives.

A whole reply is the sum of the pieces of its stream, and those don't depend on how the text was cut.
The parser is a coroutine: each `yield` waits for more text.
"""

import json
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple, TypeVar

from ..checkpoint.files import Json
from ..sampling.settings import END_THINK, THINK
from .arguments import ArgumentType, to_json
from .markers import first_marker, settled_length

CALL, END_CALL = "<tool_call>", "</tool_call>"
FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"
_END_OF_OPEN_VALUE = f"\n{END_FUNCTION}\n{END_CALL}"
_T = TypeVar("_T")
_Reading = Generator[None, None, _T]
_Sink = Callable[[str], object]


class Kind(Enum):
    REASONING = "reasoning"
    CONTENT = "content"
    CALL = "call"
    """The text is the function's name."""
    ARGUMENTS = "arguments"
    """The text is a part of the latest call's JSON."""


class Piece(NamedTuple):
    kind: Kind
    text: str


def merged(pieces: Iterable[Piece]) -> list[Piece]:
    """Joins the neighbours of one kind."""
    runs: list[tuple[Kind, list[str]]] = []
    for kind, text in pieces:
        if runs and runs[-1][0] is kind and kind is not Kind.CALL:
            runs[-1][1].append(text)
        else:
            runs.append((kind, [text]))
    return [Piece(kind, "".join(texts)) for kind, texts in runs]


@dataclass(frozen=True)
class ReplyFormat:
    starts_in_reasoning: bool = False
    may_open_reasoning: bool = False
    tools: Mapping[str, Json | None] = field(default_factory=dict)
    """Each tool's parameters. With no tools, nothing is a call."""
    one_call: bool = False
    must_call: bool = False
    """The client will read the arguments even if the reply is cut short, so they must stay JSON.

    A value is therefore sent only when it is whole.
    """


class _Text:
    """Sends on text of one kind. Whitespace waits for what follows it, and may be dropped at either end."""

    def __init__(self, kind: Kind, pieces: list[Piece], strip_start: bool) -> None:
        self._kind, self._pieces, self.strip_start = kind, pieces, strip_start
        self._whitespace: list[str] = []
        self.is_empty = True

    def add(self, text: str) -> None:
        if self.strip_start and self.is_empty:
            self._whitespace.clear()
            text = text.lstrip()
        if body := text.rstrip():
            self._pieces.append(Piece(self._kind, "".join(self._whitespace) + body))
            self._whitespace, self.is_empty = [], False
        if len(body) < len(text):
            self._whitespace.append(text[len(body) :])

    def keep_final_whitespace(self) -> None:
        if self._whitespace:
            self._pieces.append(Piece(self._kind, "".join(self._whitespace)))


class ReplyParser:
    def __init__(self, reply_format: ReplyFormat) -> None:
        self._format, self._buffer, self._ended = reply_format, "", False
        self._pieces: list[Piece] = []
        self._reasoning = _Text(Kind.REASONING, self._pieces, strip_start=True)
        self._content = _Text(Kind.CONTENT, self._pieces, strip_start=False)
        self.calls = self.finished_calls = 0
        self._ends_turn = False
        self.in_reasoning = reply_format.starts_in_reasoning
        self._reading = self._read_reply()

    @property
    def wants_no_more(self) -> bool:
        return self._format.one_call and self.finished_calls > 0

    def feed(self, text: str, ended: bool = False, ends_turn: bool = False) -> list[Piece]:
        """`ends_turn` says that the model itself ended the reply, and not a limit or a stop string."""
        self._buffer, self._ended, self._ends_turn = self._buffer + text, ended, ends_turn
        next(self._reading, None)
        pieces = self._pieces.copy()
        self._pieces.clear()
        return pieces

    def _until(self, sink: _Sink, *markers: str) -> _Reading[str | None]:
        """Passes on the text before the first marker, and returns that marker, or None at the reply's end."""
        while not (found := first_marker(self._buffer, markers)):
            length = len(self._buffer) if self._ended else settled_length(self._buffer, markers)
            text, self._buffer = self._buffer[:length], self._buffer[length:]
            sink(text)
            if self._ended:
                return None
            yield
        start, marker = found
        sink(self._buffer[:start])
        self._buffer = self._buffer[start + len(marker) :]
        return marker

    def _look_ahead(self, *tags: str) -> _Reading[tuple[str, str | None]]:
        """Reads whitespace, and returns it with the tag that comes next, if any. The tag is left unread."""
        whitespace = []
        while True:
            rest = self._buffer.lstrip()
            whitespace.append(self._buffer[: len(self._buffer) - len(rest)])
            self._buffer = rest
            found = next((tag for tag in tags if rest.startswith(tag)), None)
            if found or self._ended or not any(tag.startswith(rest) for tag in tags):
                return "".join(whitespace), found
            yield

    def _read_reply(self) -> _Reading[None]:
        if self.in_reasoning or self._format.may_open_reasoning:
            whitespace, opening = yield from self._look_ahead(THINK)
            self._buffer = self._buffer.removeprefix(THINK) if opening else whitespace + self._buffer
            self.in_reasoning = self.in_reasoning or bool(opening)
        if self.in_reasoning:
            self._content.strip_start = True
            yield from self._read_reasoning()
            self.in_reasoning = False
        markers = [CALL] if self._format.tools else []
        while not self.wants_no_more and (yield from self._until(self._content.add, *markers)):
            yield from self._read_call()
        if not self.calls:
            self._content.keep_final_whitespace()

    def _read_reasoning(self) -> _Reading[None]:
        """A call in the reasoning is only a thought, unless the model never closes its reasoning."""
        markers = [END_THINK, CALL] if self._format.tools else [END_THINK]
        if (yield from self._until(self._reasoning.add, *markers)) != CALL:
            return
        held = [CALL]
        closed = yield from self._until(held.append, END_THINK)
        text = "".join(held)
        calls, end, rest = text.rpartition(END_CALL)
        if closed or not _has_a_call(calls + end, self._format):
            self._reasoning.add(text)
        else:
            self._buffer = calls + end + rest.partition(CALL)[0]

    def _read_call(self) -> _Reading[None]:
        """A call whose name can't be read stays in the content."""
        whitespace, function = yield from self._look_ahead(FUNCTION)
        parts: list[str] = []
        end = yield from self._until(parts.append, *((">", "\n") if function else (END_CALL,)))
        text = "".join(parts)
        if end == ">" and (name := text.removeprefix(FUNCTION).strip()):
            self._begin_call(name)
            yield from self._read_parameters(self._format.tools.get(name))
        elif not function and (call := _json_call(text)):
            self._begin_call(call[0])
            self._add_arguments(call[1])
            self.finished_calls += 1
        else:
            self._content.add(CALL + whitespace + text + (end or ""))

    def _begin_call(self, name: str) -> None:
        self.calls, self._content.strip_start = self.calls + 1, True
        self._pieces.append(Piece(Kind.CALL, name))

    def _add_arguments(self, text: str) -> None:
        if text:
            self._pieces.append(Piece(Kind.ARGUMENTS, text))

    def _read_parameters(self, parameters: Json | None) -> _Reading[None]:
        self._add_arguments("{")
        separator, tags = "", (PARAMETER, END_FUNCTION, END_CALL)
        while (tag := (yield from self._until(_discard, *tags))) == PARAMETER:
            parts: list[str] = []
            if not (yield from self._until(parts.append, ">")):
                break
            name = "".join(parts).strip()
            if not (yield from self._read_argument(f"{separator}{to_json(name)}: ", name, parameters)):
                break
            separator = ", "
        is_whole = tag in (END_FUNCTION, END_CALL) or (tag is None and self._ends_turn)
        if is_whole or self._format.must_call:
            self._add_arguments("}")
        if tag == END_FUNCTION:
            yield from self._look_ahead(END_CALL)
            is_cut_short = END_CALL.startswith(self._buffer)
            self._buffer = "" if is_cut_short else self._buffer.removeprefix(END_CALL)
        self.finished_calls += is_whole

    def _read_argument(self, label: str, name: str, parameters: Json | None) -> _Reading[bool]:
        """Returns whether the value was whole. A string, which may be a long file, is sent as it arrives."""
        kind = ArgumentType.of(name, parameters)
        if kind.is_only_text and not self._format.must_call:
            self._add_arguments(f'{label}"')
            is_whole = yield from self._read_value(lambda text: self._add_arguments(to_json(text)[1:-1]))
            self._add_arguments('"' if is_whole else "")
            return is_whole
        parts: list[str] = []
        if is_whole := (yield from self._read_value(parts.append)):
            self._add_arguments(label + kind.as_json("".join(parts)))
        return is_whole

    def _read_value(self, sink: _Sink) -> _Reading[bool]:
        """Reads a value without the newline that the template puts on either side of it.

        A closing tag that no other tag follows is part of the value.
        """
        while not (self._buffer or self._ended):
            yield
        self._buffer = self._buffer.removeprefix("\n")
        while end := (yield from self._until(sink, f"\n{END_PARAMETER}", END_PARAMETER, _END_OF_OPEN_VALUE)):
            if end == _END_OF_OPEN_VALUE:
                self._buffer = end + self._buffer
                return True
            whitespace, tag = yield from self._look_ahead(PARAMETER, END_FUNCTION, END_CALL)
            if tag or (self._ended and not self._buffer):
                return True
            sink(end)
            self._buffer = whitespace + self._buffer
        return False


def _discard(_text: str) -> None:
    pass


def _json_call(text: str) -> tuple[str, str] | None:
    """The name and the arguments of a call in the syntax of Qwen3, which some fine-tunes keep."""
    try:
        call = json.loads(text)
        name, arguments = call["name"], call.get("arguments", {})
        arguments = arguments if isinstance(arguments, str) else to_json(arguments)
        (name + arguments).encode()  # This refuses half of a surrogate pair.
        return (name, arguments) if name.strip() else None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def _has_a_call(text: str, reply_format: ReplyFormat) -> bool:
    parser = ReplyParser(ReplyFormat(tools=reply_format.tools))
    parser.feed(text, ended=True)
    return parser.finished_calls > 0
