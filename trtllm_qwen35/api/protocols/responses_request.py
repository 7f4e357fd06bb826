"""The request of `/v1/responses`, and its items as messages."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from ...checkpoint.files import Json
from ..conversation import Conversation, Message, OutputFormat, PastCall, Tool, ToolChoice
from ..errors import BadRequest
from ..fields import Body, ConversationFields, Count, Echoed, NoEffect, ToolName, TopLogprobs, refused
from ..grammars import ANY_OBJECT, schema_format
from .openai_parts import Content, Function, FunctionTool, Part, read_content

LOGPROBS = "message.output_text.logprobs"


class FlatTool(Function):
    type: Literal["function"]


class Namespace(Body):
    """The model sees these tools as `namespace.name`."""

    type: Literal["namespace"]
    name: ToolName
    description: NoEffect = None
    tools: list[FlatTool]


class OfflineSearch(Body):
    """Codex offers this by default. It allows a search of OpenAI's own index only, which has nothing here."""

    type: Literal["web_search"]
    external_web_access: Literal[False]


class Item(Echoed):
    """Which of these fields an item has depends on its type."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str = ""
    output: Content = ""


class Reasoning(Body):
    effort: str | None = None
    summary: NoEffect = None
    """The reasoning itself is returned, so there is no summary."""
    generate_summary: NoEffect = None


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Annotated[Json, Field(alias="schema")] = ANY_OBJECT
    name: NoEffect = None
    description: NoEffect = None
    strict: NoEffect = None
    """A schema is always enforced."""

    def output_format(self) -> OutputFormat | None:
        return None if self.type == "text" else schema_format(self.json_schema, "text.format")


class TextOptions(Body):
    format: TextFormat = TextFormat()
    verbosity: NoEffect = None


class NamedToolChoice(Body):
    type: Literal["function"]
    name: str


def add_item(messages: list[Message], item: Item) -> None:
    """The reasoning, the text and the calls of one turn are separate items."""
    if item.type == "function_call_output":
        messages.append(Message("tool", read_content(item.output, "input"), tool_call_id=item.call_id))
        return
    parts = read_content(item.content, "input")
    if item.type == "message" and item.role != "assistant":
        if item.role is None:
            raise BadRequest("input", "a message has no role")
        messages.append(Message(item.role, parts))
        return
    last = messages[-1] if messages else None
    if last is None or last.role != "assistant" or (item.type == "reasoning" and (last.parts or last.calls)):
        messages.append(last := Message("assistant"))
    if item.type == "function_call":
        name = f"{item.namespace}.{item.name}" if item.namespace else item.name
        last.calls.append(PastCall.parse(item.call_id, name, item.arguments, "input"))
    elif item.type == "message":
        last.parts += ["\n\n", *parts] if last.parts else parts
    else:
        last.reasoning += "".join(part for part in parts if isinstance(part, str))


class ResponsesRequest(ConversationFields):
    input: Annotated[list[Item], Field(min_length=1)] | Annotated[list[Part], Field(min_length=1)] | str
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[FlatTool | FunctionTool | Namespace | OfflineSearch] = []
    tool_choice: Literal["auto", "none", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Count | None = None
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    include: list[str] = []
    """Only log-probabilities are added. The other values ask for parts of items that we never return."""
    top_logprobs: TopLogprobs = 0
    request_id: Annotated[Any, refused("the server chooses a response's id")] = None
    background: Annotated[bool, refused("this server answers only in the foreground")] = False
    truncation: Annotated[str, refused("use truncate_prompt_tokens", unless=("disabled",))] = "disabled"
    prompt: Annotated[Any, refused("this server stores no prompts")] = None
    conversation: Annotated[Any, refused("use previous_response_id")] = None
    max_tool_calls: NoEffect = None
    """It limits only OpenAI's built-in tools."""
    stream_options: NoEffect = None
    client_metadata: NoEffect = None

    def add_input(self, messages: list[Message]) -> None:
        given: Any = self.input
        if isinstance(given, str) or isinstance(given[0], Part):
            messages.append(Message("user", read_content(given, "input")))
            return
        for item in given:
            add_item(messages, item)

    def _functions(self) -> Iterator[Tool]:
        for tool in self.tools:
            if isinstance(tool, Namespace):
                yield from (one.tool()._replace(name=f"{tool.name}.{one.name}") for one in tool.tools)
            elif not isinstance(tool, OfflineSearch):
                yield (tool.function if isinstance(tool, FunctionTool) else tool).tool()

    def namespaced(self, name: str) -> Json:
        """Returns the fields by which a call's item names its function."""
        for tool in self.tools:
            if isinstance(tool, Namespace) and name.startswith(f"{tool.name}."):
                return {"namespace": tool.name, "name": name.removeprefix(f"{tool.name}.")}
        return {"name": name}

    def conversation_of(self, messages: list[Message]) -> Conversation:
        choice = self.tool_choice
        return Conversation(
            [Message("system", [self.instructions]), *messages] if self.instructions else messages,
            "input",
            tools=list(self._functions()),
            tool_choice=ToolChoice(choice) if isinstance(choice, str) else choice.name,
            parallel_calls=self.parallel_tool_calls,
            output_format=self.text.format.output_format(),
            effort=self.reasoning.effort,
        )
