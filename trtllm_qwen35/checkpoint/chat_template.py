"""What a checkpoint's chat template asks the model to write."""

import os
import re
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from ..findings import refusal
from ..isolation import IsolatedError, IsolatedFunction
from .files import Json, read_optional_json

TEMPLATE_FILE = "chat_template.jinja"
TIME_LIMIT_SECONDS = 10
MAX_TEMPLATE_BYTES = 1 << 20
_RENDERER = IsolatedFunction([str(Path(__file__).with_name("render.py"))])
"""Templates are untrusted, so they run in Jinja's sandbox, in a process with a time limit."""
_GREETING: Json = {"role": "user", "content": "Hi"}
_FIX = "copy chat_template.jinja from the model that this one was made from"


class Thinking(Enum):
    OPEN = "the prompt ends inside <think>, so replies have only the closing tag"
    CLOSED = "the prompt closes its <think> block, unless a request sets enable_thinking"
    UP_TO_THE_MODEL = "the model writes both <think> tags itself"
    NONE = "the template has no reasoning"


class ToolCalls(Enum):
    XML = "the template asks for <function=...> tool calls"
    JSON = "the template asks for JSON tool calls"
    NONE = "the template has no tool calls"


@dataclass(frozen=True)
class ChatStyle:
    thinking: Thinking
    tool_calls: ToolCalls


def _template_in(text: str, file: Path) -> str:
    """Returns the template in `text`. A failed download leaves nothing, or text like "Entry not found"."""
    if "{{" not in text and "{%" not in text:
        found = f"holds {text.strip()[:40]!r}, which is no template" if text.strip() else "is empty"
        raise refusal("template-invalid", f"the chat template in {file.name} {found}", _FIX, file)
    return text.removeprefix("\ufeff")


def read_template_file(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_TEMPLATE_BYTES + 1)
        if len(data) > MAX_TEMPLATE_BYTES:
            raise ValueError("it is larger than 1 MiB")
        return _template_in(data.decode("utf-8-sig"), file)
    except (OSError, ValueError) as cause:
        message = f"the chat template is no UTF-8 text: {cause}"
        raise refusal("template-invalid", message, _FIX, file) from None


def given_template(value: str) -> str:
    """The value of `--chat_template` is a file, or the template itself."""
    if os.path.isfile(value):
        return read_template_file(Path(value))
    if "{{" not in value and "{%" not in value:
        message = f"--chat_template is {value!r:.200}, which is neither a file nor a template"
        raise refusal("template-invalid", message, "give the path of a Jinja file")
    return value


def find_template(folder: Path) -> str | None:
    if (folder / TEMPLATE_FILE).is_file():
        return read_template_file(folder / TEMPLATE_FILE)
    for name in ("tokenizer_config.json", "chat_template.json"):
        found = read_optional_json(folder / name).get("chat_template")
        if isinstance(found, list):  # named templates
            defaults = (one for one in found if isinstance(one, dict) and one.get("name") == "default")
            found = next(defaults, {}).get("template")
        if isinstance(found, str):
            return _template_in(found, folder / name)
    return None


def _render_greeting(template: str, place: object, variables: Json) -> str:
    greeting = {"messages": [_GREETING], "add_generation_prompt": True}
    try:
        return _RENDERER(TIME_LIMIT_SECONDS, template, variables | greeting)
    except IsolatedError as cause:
        raise refusal("template-invalid", f"the chat template fails: {cause}", _FIX, place) from None


def render(template: str, variables: Json, place: object) -> str:
    """If the template fails on this conversation but takes a plain greeting, the conversation is at fault."""
    try:
        return _RENDERER(TIME_LIMIT_SECONDS, template, variables)
    except IsolatedError as cause:
        message = f"the chat template rejects this conversation: {cause}"
    _render_greeting(template, place, {key: variables[key] for key in variables if key.endswith("_token")})
    raise refusal("conversation-invalid", message, "send a user's message, with any system message first")


def _call_syntax(text: str) -> ToolCalls:
    if "<function=" in text:
        return ToolCalls.XML
    return ToolCalls.JSON if "<tool_call>" in text else ToolCalls.NONE


def _rendered(template: str, messages: list[Json], **variables: object) -> str:
    try:
        return _RENDERER(TIME_LIMIT_SECONDS, template, {"messages": messages, **variables})
    except IsolatedError:
        return ""


def tool_call_syntax(template: str) -> ToolCalls:
    """Returns the syntax that the prompt asks for when a tool is offered, or else that of a past call."""
    function = {"name": "now", "description": "The time", "parameters": {"type": "object", "properties": {}}}
    tools = [{"type": "function", "function": function}]
    offer = _rendered(template, [_GREETING], tools=tools, add_generation_prompt=True)
    asked = _call_syntax(offer)
    if asked is ToolCalls.XML or (asked is ToolCalls.JSON and re.search(r"""["']arguments["']""", offer)):
        return asked
    call = {"type": "function", "function": {"name": "now", "arguments": {}}}
    answer = {"role": "assistant", "content": "", "tool_calls": [call]}
    return _call_syntax(offer + _rendered(template, [_GREETING, answer], tools=tools))


def _thinking(template: str, place: object) -> Thinking:
    ending = _render_greeting(template, place, {}).rstrip()
    if ending.endswith(("<think>", "</think>")):
        return Thinking.OPEN if ending.endswith("<think>") else Thinking.CLOSED
    # A template that knows of reasoning writes it, strips it from the history, or can turn it off.
    reasoned = {"role": "assistant", "content": "Hello", "reasoning_content": "A greeting"}
    inline = {"role": "assistant", "content": "<think>A hidden thought</think>Hello"}
    written = _rendered(template, [_GREETING, reasoned], enable_thinking=False, add_generation_prompt=True)
    if "</think>" in written:
        return Thinking.UP_TO_THE_MODEL
    history = _rendered(template, [_GREETING, inline, _GREETING])
    return Thinking.UP_TO_THE_MODEL if "Hello" in history and "hidden" not in history else Thinking.NONE


def chat_style(template: str, place: object) -> ChatStyle:
    return ChatStyle(_thinking(template, place), tool_call_syntax(template))
