"""Renders a conversation with the model's chat template."""

import functools
import re
import uuid
from collections.abc import Mapping
from typing import NamedTuple

from ..checkpoint.chat_template import ToolCalls, render, tool_call_syntax
from ..checkpoint.files import Json
from ..checkpoint.vision_config import PLACEHOLDERS
from ..sampling.settings import END_THINK, THINK
from .conversation import Conversation, Media, Message, Tool, ToolChoice, with_one_system_message
from .errors import BadRequest
from .fields import ConversationFields

_SET_BY_THE_SERVER = {"messages", "tools", "documents", "chat_template", "add_generation_prompt"}
_ASSISTANT_HEADER, _END_OF_TURN = "<|im_start|>assistant", "<|im_end|>"


class Rendered(NamedTuple):
    text: str
    starts_in_reasoning: bool
    may_open_reasoning: bool

    @classmethod
    def of(cls, text: str) -> "Rendered":
        """Finds whether the prompt ends inside reasoning, from the tags in the turn that the model continues.

        Without ChatML, only a tag at the very end counts.
        """
        _, header, own_turn = text.rpartition(_ASSISTANT_HEADER)
        if not header or _END_OF_TURN in own_turn:
            own_turn = text.rstrip()[-len(END_THINK) :]
        opened, closed = own_turn.rfind(THINK), own_turn.rfind(END_THINK)
        return cls(text, opened > closed, opened == closed)


def _turn(message: Message) -> Json:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.calls
    ]
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }
    text = "".join(PLACEHOLDERS[part.kind] if isinstance(part, Media) else part for part in message.parts)
    return {"role": message.role, "content": text} | {key: value for key, value in optional.items() if value}


def _described(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    given = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": given}


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, object]) -> None:
        self._source, self._special_tokens = source, special_tokens
        self._words = frozenset(re.findall(r"\w+", source))

    def reads(self, variable: str) -> bool:
        return variable in self._words

    @property
    def knows_reasoning(self) -> bool:
        return THINK in self._source

    @functools.cached_property
    def call_syntax(self) -> ToolCalls:
        return tool_call_syntax(self._source)

    def _refuse_what_it_would_drop(self, conversation: Conversation, request: ConversationFields) -> None:
        if taken := sorted(_SET_BY_THE_SERVER & set(request.chat_template_kwargs)):
            raise BadRequest("chat_template_kwargs", f"the server sets {taken[0]} itself")
        offers_tools = conversation.tools and conversation.tool_choice is ToolChoice.AUTO
        for name, given in (("tools", offers_tools), ("documents", conversation.documents)):
            if given and not self.reads(name):
                fix = "start the server with a --chat_template that does"
                raise BadRequest(name, f"the chat template does not show {name} to the model; {fix}")

    def _variables(self, conversation: Conversation, request: ConversationFields) -> Json:
        variables = {
            **self._special_tokens,
            "tools": [_described(tool) for tool in conversation.tools] or None,
            "documents": conversation.documents or None,
            "add_generation_prompt": conversation.add_generation_prompt,
        }
        if conversation.effort == "none":
            variables["enable_thinking"] = False
        elif conversation.effort:
            variables |= {"enable_thinking": True, "reasoning_effort": conversation.effort}
        for thinking in (conversation.thinking, request.enable_thinking):
            if thinking is not None:
                variables["enable_thinking"] = thinking
        return variables | request.chat_template_kwargs

    def _continued(self, turns: list[Json], variables: Json, field: str) -> str:
        """The prompt ends where the last message's content does."""
        end = uuid.uuid4().hex
        turns[-1]["content"] += end
        text = render(self._source, variables | {"messages": turns, "add_generation_prompt": False}, "")
        if end not in text:
            raise BadRequest(field, "the chat template leaves out the last message, so it can't be continued")
        return text.partition(end)[0]

    def render(self, conversation: Conversation, request: ConversationFields) -> Rendered:
        self._refuse_what_it_would_drop(conversation, request)
        turns = [_turn(message) for message in with_one_system_message(conversation.messages)]
        variables = self._variables(conversation, request)
        if conversation.continue_final_message:
            return Rendered.of(self._continued(turns, variables, conversation.field))
        return Rendered.of(render(self._source, variables | {"messages": turns}, ""))
