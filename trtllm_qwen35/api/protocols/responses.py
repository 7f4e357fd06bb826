"""`/v1/responses`."""

import contextlib
import itertools
import time
import uuid
from collections.abc import Iterator

from ...checkpoint.files import Json
from ..conversation import Message
from ..errors import ApiError, BadRequest
from ..prompts import Replies
from ..reply import Delta
from ..reply_parser import Kind
from ..response_store import StoredResponse
from ..service import Service
from .blocks import Block, Blocks
from .exchange import described_tokens, named_event
from .responses_request import LOGPROBS, Item, ResponsesRequest, add_item

# Each kind of item has the prefix of its text's events, and the field that the last of them has.
_TEXT_EVENTS = {
    Kind.REASONING: ("response.reasoning_text", "text"),
    Kind.CONTENT: ("response.output_text", "text"),
    Kind.CALL: ("response.function_call_arguments", "arguments"),
}
_REPEATED = {
    *("instructions", "metadata", "parallel_tool_calls", "tool_choice", "tools"),
    *("max_output_tokens", "previous_response_id", "temperature", "top_p"),
}


def _earlier_messages(service: Service, id_: str | None) -> list[Message]:
    if id_ is None:
        return []
    if stored := service.responses.get(id_):
        return list(stored.messages)
    message = "no such response is stored; send the whole conversation as input"
    raise BadRequest("previous_response_id", message)


class Response(Blocks):
    form = ResponsesRequest

    def __init__(self, service: Service, request: ResponsesRequest) -> None:
        self._messages = _earlier_messages(service, request.previous_response_id)
        request.add_input(self._messages)
        self._wants_logprobs = bool(request.top_logprobs) or LOGPROBS in request.include
        logprobs = request.top_logprobs if self._wants_logprobs else None
        replies = Replies(request.max_output_tokens, logprobs=logprobs)
        self.job = service.prompts.conversation_job(request, request.conversation_of(self._messages), replies)
        self._service, self._id, self._numbers = service, uuid.uuid4().hex, itertools.count()
        self._stores = request.store and service.responses.is_on
        self._heading = request.model_dump(include=_REPEATED) | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": service.name,
        }
        self.blocks, self._namespaced = [], request.namespaced
        self._logprobs: list[Json] = []
        """The log-probabilities of all the reply's tokens, which its text item carries."""
        self._logprobs_sent = 0

    def _event(self, data: Json) -> str:
        return named_event(data | {"sequence_number": next(self._numbers)})

    def _place(self, block: Block) -> Json:
        return {"item_id": f"item_{self._id}_{block.index}", "output_index": block.index, "content_index": 0}

    def _item(self, block: Block) -> Json:
        status = "incomplete" if block.is_cut_short else "completed"
        item: Json = {"id": self._place(block)["item_id"], "status": status}
        if block.kind is Kind.CALL:
            call = {"call_id": f"call_{self._id}_{block.index}", "arguments": block.text}
            return item | {"type": "function_call"} | call | self._namespaced(block.name)
        if block.kind is Kind.REASONING:
            part: Json = {"type": "reasoning_text", "text": block.text}
            return item | {"type": "reasoning", "summary": [], "content": [part]}
        part = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": self._logprobs}
        return item | {"type": "message", "role": "assistant", "content": [part]}

    def _opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        empty: Json = item | {"status": "in_progress"} | ({} if block.kind is Kind.CALL else {"content": []})
        yield {"type": "response.output_item.added", "output_index": block.index, "item": empty}
        for part in item.get("content", ()):
            yield {"type": "response.content_part.added", **self._place(block), "part": part}

    def _grew(self, block: Block, text: str) -> Iterator[Json]:
        logprobs, self._logprobs_sent = self._logprobs[self._logprobs_sent :], len(self._logprobs)
        kind = f"{_TEXT_EVENTS[block.kind][0]}.delta"
        yield {"type": kind, **self._place(block), "delta": text, "logprobs": logprobs}

    def _closed(self, block: Block) -> Iterator[Json]:
        (prefix, field), item = _TEXT_EVENTS[block.kind], self._item(block)
        own: Json = self._namespaced(block.name) if block.kind is Kind.CALL else {"logprobs": []}
        yield {"type": f"{prefix}.done", **self._place(block), field: block.text, **own}
        for part in item.get("content", ()):
            yield {"type": "response.content_part.done", **self._place(block), "part": part}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _follow(self, delta: Delta) -> Iterator[Json]:
        if self._wants_logprobs:
            self._logprobs += described_tokens(self._service, delta)
        return super()._follow(delta)

    def _store(self, body: Json) -> None:
        for item in body["output"]:
            with contextlib.suppress(BadRequest):  # A call's arguments may be no JSON object.
                add_item(self._messages, Item.model_validate(item))
        self._service.responses.add(StoredResponse(body, self._messages))

    def _body(self, last: Delta) -> Json:
        assert last.ending
        usage = {
            "input_tokens": self.job.prompt_tokens,
            "input_tokens_details": {"cached_tokens": last.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": last.ending.tokens,
            "output_tokens_details": {"reasoning_tokens": last.ending.reasoning_tokens},
            "total_tokens": self.job.prompt_tokens + last.ending.tokens,
        }
        status: Json = {"status": "completed"}
        if last.ending.reason == "length":
            status = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        output = [self._item(block) for block in self.blocks]
        body = self._heading | status | {"output": output, "usage": usage}
        if self._stores:
            self._store(body)
        return body

    def _ended(self, last: Delta) -> Iterator[Json]:
        """Always sends `response.completed`.

        OpenAI has `response.incomplete` too, but its stream helper raises without this event.
        """
        yield {"type": "response.completed", "response": self._body(last)}

    def opening(self, first: Delta) -> Iterator[str]:
        response = self._heading | {"status": "in_progress", "output": []}
        for stage in ("created", "in_progress"):
            yield self._event({"type": f"response.{stage}", "response": response})

    def error_events(self, error: ApiError) -> Iterator[str]:
        """The first event makes OpenAI's client raise, and Codex reads the second."""
        body = self.error_body(error)
        yield self._event(body["error"] | body | {"type": "error"})
        failed = {"status": "failed", "output": [], "error": {"code": "server_error", "message": str(error)}}
        yield self._event({"type": "response.failed", "response": self._heading | failed})
