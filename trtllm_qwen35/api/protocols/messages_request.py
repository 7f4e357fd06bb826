"""The request of Anthropic's `/v1/messages`, and its blocks as messages."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from ...checkpoint.files import Json
from ..conversation import Conversation, Media, Message, PastCall, Tool, ToolChoice
from ..errors import BadRequest
from ..fields import Body, ConversationFields, Count, CountOrZero, Echoed, NoEffect, Stops, ToolName
from ..grammars import schema_format

_TOOL_CHOICES = {"auto": ToolChoice.AUTO, "any": ToolChoice.REQUIRED, "none": ToolChoice.NONE}


class ImageSource(Echoed):
    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class ContentBlock(Echoed):
    """Which of these fields a block has depends on its type."""

    type: Literal["text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str = ""
    source: ImageSource | None = None
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: "list[ContentBlock] | str" = ""
    is_error: bool = False


def _parts(content: list[ContentBlock] | str) -> list[str | Media]:
    """Returns the text and images of some blocks. Neighbouring text blocks become paragraphs."""
    if isinstance(content, str):
        return [content]
    parts: list[str | Media] = []
    for block in content:
        if block.type == "text":
            parts += ["\n\n", block.text] if parts and isinstance(parts[-1], str) else [block.text]
        elif block.type == "image":
            if (source := block.source) is None:
                raise BadRequest("messages", "an image has no source")
            url = source.url if source.type == "url" else f"data:;base64,{source.data}"
            parts.append(Media("image", url))
    return parts


class Turn(Echoed):
    role: Literal["user", "assistant", "system"]
    content: list[ContentBlock] | str

    def messages(self) -> Iterator[Message]:
        blocks = [] if isinstance(self.content, str) else self.content
        parts, results = _parts(self.content), [block for block in blocks if block.type == "tool_result"]
        for result in results:
            flag = ["Error: "] if result.is_error else []
            yield Message("tool", [*flag, *_parts(result.content)], tool_call_id=result.tool_use_id)
        if parts or not results:
            calls = [
                PastCall(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"
            ]
            role = "developer" if self.role == "system" else self.role
            yield Message(role, parts, "".join(block.thinking for block in blocks), calls)


class ClientTool(Body):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json | None = None
    strict: bool = False
    cache_control: NoEffect = None
    eager_input_streaming: NoEffect = None
    defer_loading: NoEffect = None
    """There is no tool search here, so the model sees every tool."""


class Choice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: CountOrZero | None = None
    display: NoEffect = None


class JsonFormat(Body):
    type: Literal["json_schema"]
    json_schema: Annotated[Json, Field(alias="schema")]


class OutputConfig(Body):
    effort: str | None = None
    format: JsonFormat | None = None


class ContextEdit(Echoed):
    """Claude Code sends the one edit that removes nothing."""

    type: Annotated[str, Field(pattern="^clear_thinking")]
    keep: Literal["all"]


class ContextManagement(Body):
    edits: list[ContextEdit] = []


def _only_text(system: Any) -> Any:
    if not isinstance(system, str) and any(block.type != "text" for block in system):
        raise ValueError("it may have only text")
    return system


class MessagesRequest(ConversationFields):
    messages: Annotated[list[Turn], Field(min_length=1)]
    system: Annotated[list[ContentBlock] | str, AfterValidator(_only_text)] = ""
    max_tokens: Count | None = None
    stop: Annotated[Stops, Field(alias="stop_sequences")] = []
    tools: list[ClientTool] = []
    tool_choice: Choice = Choice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: JsonFormat | None = None
    context_management: ContextManagement = ContextManagement()
    cache_control: NoEffect = None
    inference_geo: NoEffect = None

    def conversation(self) -> Conversation:
        """As at Anthropic, the model thinks only when asked, and goes on from an assistant's last message."""
        system = [Message("system", _parts(self.system))] if self.system else []
        wanted, thinks = self.output_config.format or self.output_format, self.thinking.type != "disabled"
        messages = [message for turn in self.messages for message in turn.messages()]
        return Conversation(
            [*system, *messages],
            tools=[Tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools],
            tool_choice=_TOOL_CHOICES.get(self.tool_choice.type, self.tool_choice.name),
            parallel_calls=not self.tool_choice.disable_parallel_tool_use,
            output_format=schema_format(wanted.json_schema, "output_config.format") if wanted else None,
            effort=self.output_config.effort if thinks else None,
            thinking=thinks,
            thinking_budget=self.thinking.budget_tokens,
            continue_final_message=messages[-1].role == "assistant" and not messages[-1].calls,
        )
