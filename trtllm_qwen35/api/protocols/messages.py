"""Anthropic's `/v1/messages`."""

import uuid
from collections.abc import Iterator

import pydantic_core

from ...checkpoint.files import Json
from ..errors import ApiError
from ..prompts import Replies
from ..reply import Delta, Ending
from ..reply_parser import Kind
from ..service import Service
from .blocks import Block, Blocks
from .messages_request import MessagesRequest

_ERROR_TYPES = {400: "invalid_request_error", 404: "not_found_error", 413: "request_too_large"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# Each kind of block has the type of its deltas, and the field that holds their text.
_DELTAS = {
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.CONTENT: ("text_delta", "text"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}


def _input(arguments: str) -> Json:
    """Parses a call's arguments. As at Anthropic, a call that was cut short keeps those that are whole."""
    try:
        return {**pydantic_core.from_json(arguments, allow_partial=True)}
    except (ValueError, TypeError):
        return {}


def _stop(ending: Ending) -> Json:
    if ending.reason == "stop" and isinstance(ending.stop, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": ending.stop}
    return {"stop_reason": _STOP_REASONS[ending.reason], "stop_sequence": None}


def count_tokens(service: Service, request: MessagesRequest) -> Json:
    prompt, _ = service.prompts.rendered(request, request.conversation())
    return {"input_tokens": len(prompt.token_ids)}


class Messages(Blocks):
    form = MessagesRequest

    def __init__(self, service: Service, request: MessagesRequest) -> None:
        replies = Replies(request.max_tokens)
        self.job = service.prompts.conversation_job(request, request.conversation(), replies)
        self._id, self.blocks = uuid.uuid4().hex, []
        self._heading = {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": service.name,
        }

    @staticmethod
    def error_body(error: ApiError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": str(error)}}

    def _content(self, block: Block) -> Json:
        if block.kind is Kind.CALL:
            call = {"id": f"toolu_{self._id}_{block.index}", "name": block.name, "input": _input(block.text)}
            return {"type": "tool_use"} | call
        if block.kind is Kind.REASONING:  # Some clients send back only the thinking that has a signature.
            return {"type": "thinking", "thinking": block.text, "signature": self._id}
        return {"type": "text", "text": block.text}

    def _usage(self, delta: Delta, output_tokens: int) -> Json:
        return {
            "input_tokens": self.job.prompt_tokens - delta.cached_tokens,
            "cache_read_input_tokens": delta.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": output_tokens,
        }

    def _opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block)}

    def _grew(self, block: Block, text: str) -> Iterator[Json]:
        kind, field = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}

    def _closed(self, block: Block) -> Iterator[Json]:
        if block.kind is Kind.REASONING:
            signature = {"type": "signature_delta", "signature": self._id}
            yield {"type": "content_block_delta", "index": block.index, "delta": signature}
        yield {"type": "content_block_stop", "index": block.index}

    def _ended(self, last: Delta) -> Iterator[Json]:
        assert last.ending
        usage = self._usage(last, last.ending.tokens)
        yield {"type": "message_delta", "delta": _stop(last.ending), "usage": usage}
        yield {"type": "message_stop"}

    def _body(self, last: Delta) -> Json:
        assert last.ending
        content = [self._content(block) for block in self.blocks]
        usage = self._usage(last, last.ending.tokens)
        return self._heading | {"content": content, "usage": usage} | _stop(last.ending)

    def opening(self, first: Delta) -> Iterator[str]:
        usage = self._usage(first, 0)
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield self._event({"type": "message_start", "message": self._heading | empty})

    def error_events(self, error: ApiError) -> Iterator[str]:
        yield self._event(self.error_body(error))
