"""A conversation as every protocol hands it on: messages, tools, and what the reply must be."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import pydantic_core

from ..checkpoint.files import Json
from .errors import BadRequest


class Media(NamedTuple):
    kind: str
    """Either `image` or `video`."""
    url: str


class PastCall(NamedTuple):
    id: str
    name: str
    arguments: Json

    @classmethod
    def parse(cls, id_: str, name: str, arguments: str | Json, field: str) -> "PastCall":
        """Parses the arguments, since templates go through them one by one.

        A call that was cut short keeps the arguments that are whole.
        """
        try:
            parsed: Any = arguments
            if isinstance(arguments, str):
                parsed = pydantic_core.from_json(arguments or "{}", allow_partial=True)
            return cls(id_, name, {**parsed})
        except (ValueError, TypeError) as cause:
            raise BadRequest(field, f"the arguments of {name:.100} are not a JSON object") from cause


@dataclass
class Message:
    role: str
    parts: list[str | Media] = field(default_factory=list)
    reasoning: str = ""
    calls: list[PastCall] = field(default_factory=list)
    tool_call_id: str | None = None
    name: str | None = None


class Tool(NamedTuple):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class ToolChoice(Enum):
    AUTO = "auto"
    NONE = "none"
    REQUIRED = "required"


class OutputFormat(NamedTuple):
    field: str
    grammar: Json
    """The format of a structural tag, for what follows the reasoning."""


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    field: str = "messages"
    """The request's field that the messages came from."""
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice | str = ToolChoice.AUTO
    """A string is the name of the one tool to call."""
    parallel_calls: bool = True
    output_format: OutputFormat | None = None
    effort: str | None = None
    thinking: bool | None = None
    thinking_budget: int | None = None
    documents: Sequence[Json] = ()
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in (ToolChoice.AUTO, ToolChoice.NONE)

    @property
    def callable_tools(self) -> list[Tool]:
        if isinstance(self.tool_choice, str):
            return [tool for tool in self.tools if tool.name == self.tool_choice]
        return [] if self.tool_choice is ToolChoice.NONE else list(self.tools)

    @property
    def one_call(self) -> bool:
        return isinstance(self.tool_choice, str) or not self.parallel_calls


def with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """Joins the leading system messages, since Qwen's templates take only one, at the start.

    A later developer message becomes a user message.
    """
    leading = list(itertools.takewhile(lambda message: message.role in ("system", "developer"), messages))
    joined = [part for message in leading for part in ("\n\n", *message.parts)][1:]
    later = [
        Message("user", message.parts) if message.role == "developer" else message
        for message in messages[len(leading) :]
    ]
    return [Message("system", joined), *later] if leading else later
