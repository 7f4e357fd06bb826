"""A client's messages as the model's prompt."""

import json
from collections.abc import Sequence
from typing import Any

from ....checkpoint.files import Json
from ....findings import Qwen35Error
from ...media import PLACEHOLDERS
from ..generation import Prompt
from ..vision import decode_image
from .engine import Engine
from .reply_parser import ReplyParser
from .requests import (
    BadRequest,
    ConversationRequest,
    Function,
    ImageUrl,
    Message,
    Part,
    ToolCall,
    client_message,
)

_NOT_TEMPLATE_VARIABLES = {
    *("messages", "conversation", "tools", "chat_template", "rendered", "add_generation_prompt"),
    *("tokenize", "continue_final_message", "return_dict", "return_assistant_tokens_mask"),
}


def _text_of(part: Part, engine: Engine, images: list[Any], field: str) -> str:
    """An image is added to `images`, and leaves its placeholder."""
    if part.type not in ("image_url", "input_image"):
        if part.text is None:
            raise BadRequest(field, f"a part of type {part.type!r} has no text")
        return part.text
    if isinstance(engine.images, str):
        reason = f"this server takes text only, and a part has the type {part.type!r}: {engine.images}"
        raise BadRequest(field, reason)
    images.append(
        decode_image(part.image_url.url if isinstance(part.image_url, ImageUrl) else part.image_url)
    )
    return PLACEHOLDERS["image"]


def _past_call(call: ToolCall, field: str) -> Json:
    """Templates go through the arguments one by one."""
    arguments = call.function.arguments or {}
    try:
        arguments = {**json.loads(arguments)} if isinstance(arguments, str) else arguments
    except (ValueError, TypeError) as cause:
        raise BadRequest(field, f"the arguments of {call.function.name} are not a JSON object") from cause
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.function.name, "arguments": arguments},
    }


def _turn(message: Message, engine: Engine, images: list[Any], field: str) -> Json:
    content = message.content
    if content is None and message.role != "assistant":
        raise BadRequest(field, f"a message of the role {message.role!r} has no content")
    if isinstance(content, list):
        content = "".join(_text_of(part, engine, images, field) for part in content)
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [_past_call(call, field) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
    }
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": content or ""} | {key: value for key, value in optional.items() if value}


def _variables(request: ConversationRequest, effort: str | None) -> Json:
    if taken := sorted(_NOT_TEMPLATE_VARIABLES & set(request.chat_template_kwargs)):
        raise BadRequest("chat_template_kwargs", f"the server sets {taken[0]} itself")
    if effort is None:
        return request.chat_template_kwargs
    thinking = (
        {"enable_thinking": False}
        if effort == "none"
        else {"enable_thinking": True, "reasoning_effort": effort}
    )
    return thinking | request.chat_template_kwargs


def prepare(
    engine: Engine,
    request: ConversationRequest,
    messages: Sequence[Message],
    functions: Sequence[Function],
    effort: str | None,
    field: str,
) -> tuple[Prompt, ReplyParser]:
    """`field` is the one that the messages came from."""
    if not engine.tokenizer.chat_template:
        raise BadRequest(field, "this model has no chat template; use /v1/completions")
    if any(function.strict for function in functions):
        raise BadRequest("tools", "this server can't enforce `strict`; leave it out")
    functions = functions if request.tool_choice == "auto" else ()
    tools = [
        {
            "type": "function",
            "function": one.model_dump(include={"name", "description", "parameters"}, exclude_none=True),
        }
        for one in functions
    ]
    images: list[Any] = []
    try:
        turns = [_turn(message, engine, images, field) for message in messages]
        engine.refuse_huge("".join(turn["content"] for turn in turns if turn["role"] == "user"), field)
        text = engine.tokenizer.apply_chat_template(
            turns,
            tools=tools or None,
            add_generation_prompt=True,
            tokenize=False,
            **_variables(request, effort),
        )
        engine.refuse_huge(text, field)
        if images and not isinstance(engine.images, str):
            prompt = engine.images.prompt(text, images, engine.encode)
        else:
            prompt = Prompt(engine.encode(text))
    except Qwen35Error as refused:
        raise BadRequest(field, client_message(refused)) from refused
    return prompt, ReplyParser(text.rstrip().endswith("<think>"), functions, request.parallel_tool_calls)
