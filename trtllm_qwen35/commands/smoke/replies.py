"""Replies in OpenAI's format, whole or streamed. A malformed one raises `ValueError`."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, NonNegativeInt, ValidationError, field_validator
from pydantic_core import PydanticUseDefault

from ...checkpoint.files import Json, first_line


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Token:
    """One token of a reply, as the server reports it when asked for log-probabilities."""

    text: str
    id: int | None
    logprob: float
    top_logprobs: tuple[float, ...]
    """The log-probabilities of the likeliest tokens at that place, in order."""


@dataclass(frozen=True)
class Answer:
    text: str
    finish_reason: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    token_ids: tuple[int, ...] | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    tokens: tuple[Token, ...] = ()
    cached_tokens: int = 0


@dataclass(frozen=True)
class Chunk:
    """One event of a streamed completion."""

    seconds: float
    """The event arrived this long after the request was sent."""
    text: str | None
    """It is None in an event without a choice, such as the one that closes a stream with its usage."""
    tokens_so_far: int | None
    """Most servers give this count only at the end."""


class _Object(BaseModel, strict=True):
    """A missing or null field is empty. One of another type makes the reply malformed."""

    @field_validator("*", mode="before")
    @classmethod
    def _clean(cls, value: object) -> object:
        if value is None:
            raise PydanticUseDefault
        if isinstance(value, str):  # JSON can hold half a surrogate pair, and a tokenizer can't
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return value


class Model(_Object):
    id: str = ""
    owned_by: object = None


class _Models(_Object):
    data: list[Model] = []


class _Function(_Object):
    name: str = ""
    arguments: str = ""


class _Call(_Object):
    index: int = 0
    id: str = ""
    function: _Function = _Function()


class _Message(_Object):
    content: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[_Call] = []


class _Rival(_Object):
    logprob: float = math.nan


class _Token(_Rival):
    id: int = -1
    token: str = ""
    top_logprobs: list[_Rival] = []


class _Logprobs(_Object):
    """TensorRT-LLM, vLLM and SGLang fill the first three. llama.cpp has the form of a chat reply."""

    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float | None] | None] = []
    content: list[_Token] = []

    def by_token(self) -> Iterator[Token]:
        for token in self.content:
            top = _in_order(rival.logprob for rival in token.top_logprobs)
            yield Token(token.token, token.id if token.id >= 0 else None, token.logprob, top)
        tops = itertools.chain(self.top_logprobs, itertools.repeat(None))
        for text, logprob, rivals in zip(self.tokens, self.token_logprobs, tops, strict=False):
            top = _in_order((rivals or {}).values())
            yield Token(text, None, math.nan if logprob is None else logprob, top)


def _in_order(logprobs: Iterable[float | None]) -> tuple[float, ...]:
    return tuple(sorted((value for value in logprobs if value is not None), reverse=True))


class _Choice(_Object):
    logprobs: _Logprobs = _Logprobs()
    finish_reason: str = ""
    text: str = ""
    token_ids: list[NonNegativeInt] = []
    message: _Message = _Message()
    delta: _Message = _Message()


class _PromptDetails(_Object):
    cached_tokens: int = 0


class _Usage(_Object):
    prompt_tokens_details: _PromptDetails = _PromptDetails()
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Event(_Object):
    choices: list[_Choice] = []
    usage: Json = {}


def fault(cause: Exception) -> str:
    """What is wrong with a reply. It quotes no value, since a value may hold the API key."""
    if not isinstance(cause, ValidationError):
        return first_line(cause)
    first = cause.errors()[0]
    problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
    if not first["loc"]:
        return problem
    return f"`{'.'.join(map(str, first['loc']))}`: {problem}"


def models(reply: object) -> list[Model]:
    return _Models.model_validate(reply).data


def chunk_of(event: object, seconds: float) -> Chunk:
    parsed = _Event.model_validate(event)
    text = parsed.choices[0].text if parsed.choices else None
    return Chunk(seconds, text, _Usage.model_validate(parsed.usage).completion_tokens or None)


def stream_events(body: str) -> Iterator[Any]:
    # `splitlines` would also cut at characters that JSON leaves unescaped.
    for line in body.split("\n"):
        if line.startswith("data:") and (data := line[5:].strip()) not in ("", "[DONE]"):
            yield json.loads(data)


def assemble(events: list[Any], part: str | None) -> Answer:
    """Joins a stream. A whole reply is a stream of one. `part` is the choice's key that holds a message."""
    text = reasoning = finish = ""
    calls: dict[int, ToolCall] = {}
    ids = None
    tokens: list[Token] = []
    usage: Json = {}
    for event in map(_Event.model_validate, events):
        usage = event.usage or usage
        for choice in event.choices[:1]:
            finish = choice.finish_reason or finish
            if part is None:
                text, ids = choice.text, tuple(choice.token_ids) or None
                tokens += choice.logprobs.by_token()
                continue
            message = choice.delta if part == "delta" else choice.message
            text += message.content
            reasoning += message.reasoning_content or message.reasoning
            for place, call in enumerate(message.tool_calls):
                index = call.index if part == "delta" else place
                start = calls.get(index, ToolCall("", "", ""))
                arguments = start.arguments + call.function.arguments
                calls[index] = ToolCall(start.id or call.id, start.name or call.function.name, arguments)
    if not finish:
        raise ValueError("it has no choice with a `finish_reason`")
    counts = _Usage.model_validate(usage)
    prompt_tokens, completion_tokens = counts.prompt_tokens or None, counts.completion_tokens or None
    return Answer(
        text,
        finish,
        reasoning,
        tuple(calls.values()),
        ids,
        prompt_tokens,
        completion_tokens,
        tuple(tokens),
        counts.prompt_tokens_details.cached_tokens,
    )
