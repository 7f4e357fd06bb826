"""`/v1/responses`, without stored conversations."""

import time
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence

from ....checkpoint.files import Json
from .conversation import prepare
from .engine import Choice, Engine, Job
from .reply_parser import Parsed
from .requests import BadRequest, CalledFunction, Item, Message, Part, ResponsesRequest, Tool, ToolCall

# For each type of output item: the prefix of its text's events, and the field that they end with.
_TEXT_EVENTS = {
    "reasoning": ("response.reasoning_text", "text"),
    "message": ("response.output_text", "text"),
    "function_call": ("response.function_call_arguments", "arguments"),
}


def _add_item(messages: list[Message], item: Item) -> None:
    """The reasoning, the text and the calls of one turn are separate items."""
    if item.type == "function_call_output":
        messages.append(Message(role="tool", content=item.output, tool_call_id=item.call_id))
        return
    if item.type == "message" and item.role != "assistant":
        if item.role is None:
            raise BadRequest("input", "a message has no role")
        messages.append(Message(role=item.role, content=item.content))
        return
    last = messages[-1] if messages else None
    if last is None or last.role != "assistant" or (last.content and item.type != "function_call"):
        messages.append(last := Message(role="assistant"))
    if item.type == "function_call":
        last.tool_calls.append(
            ToolCall(id=item.call_id, function=CalledFunction(name=item.name, arguments=item.arguments))
        )
    elif item.type == "message":
        last.content = item.content
    elif isinstance(item.content, list):
        last.reasoning_content = "".join(part.text or "" for part in item.content)


def _messages(request: ResponsesRequest) -> list[Message]:
    messages = [Message(role="system", content=request.instructions)] if request.instructions else []
    if isinstance(request.input, str) or isinstance(request.input[0], Part):
        return [*messages, Message.model_validate({"role": "user", "content": request.input})]
    for item in request.input:
        assert isinstance(item, Item)
        _add_item(messages, item)
    return messages


def _text_of(item: Json) -> str:
    return item["arguments"] if item["type"] == "function_call" else item["content"][0]["text"]


def _place(index: int, item: Json) -> Json:
    return {"item_id": item["id"], "output_index": index, "content_index": 0}


def _opening(index: int, item: Json) -> Iterator[Json]:
    empty: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
    yield {
        "type": "response.output_item.added",
        "output_index": index,
        "item": item | empty | {"status": "in_progress"},
    }
    for part in item.get("content", ()):
        yield {"type": "response.content_part.added", **_place(index, item), "part": part | {"text": ""}}


def _closing(index: int, item: Json) -> Iterator[Json]:
    prefix, field = _TEXT_EVENTS[item["type"]]
    yield {"type": f"{prefix}.done", **_place(index, item), field: _text_of(item), "logprobs": []}
    for part in item.get("content", ()):
        yield {"type": "response.content_part.done", **_place(index, item), "part": part}
    yield {"type": "response.output_item.done", "output_index": index, "item": item}


def _changes(before: Sequence[Json], now: Sequence[Json]) -> Iterator[Json]:
    """Only the last item of `before` can have grown. The last of `now` is left open."""
    for index in range(max(len(before) - 1, 0), len(now)):
        item, sent = now[index], _text_of(before[index]) if index < len(before) else ""
        if index >= len(before):
            yield from _opening(index, item)
        if delta := _text_of(item)[len(sent) :]:
            yield {
                "type": f"{_TEXT_EVENTS[item['type']][0]}.delta",
                **_place(index, item),
                "delta": delta,
                "logprobs": [],
            }
        if index < len(now) - 1:
            yield from _closing(index, item)


class Response:
    """One request, made ready to run. Its constructor raises `BadRequest`."""

    def __init__(self, engine: Engine, request: ResponsesRequest) -> None:
        functions = [tool.function if isinstance(tool, Tool) else tool for tool in request.tools]
        prompt, self._parser = prepare(
            engine, request, _messages(request), functions, request.reasoning.effort, "input"
        )
        self.engine, self._id = engine, uuid.uuid4().hex
        self.job = Job(
            request, [prompt], [engine.sampling(request, prompt, "input", request.max_output_tokens)]
        )
        repeated = request.model_dump(
            include={"instructions", "metadata", "parallel_tool_calls", "tool_choice", "tools"}
        )
        self._heading = repeated | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": engine.name,
        }

    def _items(self, parsed: Parsed, finished: bool) -> list[Json]:
        items: list[Json] = []
        if parsed.reasoning:
            part: Json = {"type": "reasoning_text", "text": parsed.reasoning}
            items.append({"type": "reasoning", "summary": [], "content": [part]})
        if parsed.content or (finished and not parsed.calls):
            part = {"type": "output_text", "text": parsed.content, "annotations": []}
            items.append({"type": "message", "role": "assistant", "content": [part]})
        for number, call in enumerate(parsed.calls):
            items.append({"type": "function_call", "call_id": f"call_{self._id}_{number}", **call._asdict()})
        return [
            item | {"id": f"item_{self._id}_{index}", "status": "completed"}
            for index, item in enumerate(items)
        ]

    def whole(self, choices: Sequence[Choice]) -> Json:
        (choice,), counted = choices, self.job.usage(choices)
        usage = {
            "input_tokens": counted["prompt_tokens"],
            "output_tokens": counted["completion_tokens"],
            "total_tokens": counted["total_tokens"],
        }
        output = self._items(self._parser.parse(choice.text, finished=True), finished=True)
        status: Json = {"status": "completed"}
        if choice.finish_reason == "length":
            status = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return self._heading | status | {"output": output, "usage": usage}

    async def _unnumbered_events(self) -> AsyncIterator[Json]:
        for stage in ("created", "in_progress"):
            yield {
                "type": f"response.{stage}",
                "response": self._heading | {"status": "in_progress", "output": []},
            }
        items: list[Json] = []
        async for choice in self.engine.run(self.job):
            finished = bool(choice.finish_reason)
            before, items = items, self._items(self._parser.parse(choice.text, finished), finished)
            for event in _changes(before, items):
                yield event
        for event in _closing(len(items) - 1, items[-1]):
            yield event
        yield {"type": "response.completed", "response": self.whole([choice])}

    async def events(self) -> AsyncIterator[Json | str]:
        number = 0
        async for event in self._unnumbered_events():
            yield event | {"sequence_number": number}
            number += 1
