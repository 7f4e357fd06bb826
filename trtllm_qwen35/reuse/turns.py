"""Finds the places in a prompt where Qwen's chat templates make a later prompt differ from it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

_TURN_START = "<|im_start|>"


class Turns(NamedTuple):
    """Each place is a count of tokens. A prompt that is no chat has only the first."""

    last_reply: int
    """The next turn of a tool loop repeats the prompt up to here."""
    first_reply_to_user: int = 0
    """After a new user message, the templates drop the reasoning of every reply from this one on."""
    system_end: int = 0


@dataclass(frozen=True)
class Headers:
    """The tokens that open each kind of turn. They are empty for a model whose tokenizer is unknown."""

    assistant: tuple[int, ...] = ()
    user: tuple[int, ...] = ()
    tool_result: tuple[int, ...] = ()
    """The templates put a tool's result in a user's turn."""

    @classmethod
    def of(cls, encode: Callable[[str], list[int]]) -> "Headers":
        roles = ("assistant", "user", "user\n<tool_response>")
        return cls(*(tuple(encode(_TURN_START + role)) for role in roles))

    def _places(self, tokens: list[int], header: tuple[int, ...]) -> Iterator[int]:
        place = -1
        with contextlib.suppress(ValueError):
            while header:
                place = tokens.index(header[0], place + 1)
                if tuple(tokens[place : place + len(header)]) == header:
                    yield place

    def turns(self, tokens: list[int]) -> Turns:
        replies = list(self._places(tokens, self.assistant))
        users = sorted({*self._places(tokens, self.user)} - {*self._places(tokens, self.tool_result)})
        if not (replies and users):
            return Turns(len(tokens) - 1)
        first_reply = next((place for place in replies if place > users[-1]), replies[-1])
        return Turns(replies[-1], first_reply, users[0])
