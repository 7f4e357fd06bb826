"""The host's two completion endpoints, with request types that suit this family."""

from typing import Any

from fastapi import Request, Response
from pydantic import ValidatorFunctionWrapHandler, field_validator
from tensorrt_llm.serve.openai_protocol import ChatCompletionRequest, CompletionRequest

from . import replies

_REASONING_KEYS = ("reasoning_content", "reasoning")


def _without_reasoning(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    return {key: value for key, value in message.items() if key not in _REASONING_KEYS}


class _ChatWithReasoning(ChatCompletionRequest):
    @field_validator("messages", mode="wrap")
    @classmethod
    def _keep_reasoning(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """Host fault: its validation refuses or drops the reasoning that its own replies carry."""
        if not isinstance(given, list):
            return validate(given)
        messages = validate([_without_reasoning(message) for message in given])
        for message, source in zip(messages, given, strict=True):
            if reasoning := source.get("reasoning_content") or source.get("reasoning"):
                if not isinstance(reasoning, str):
                    raise ValueError("reasoning_content must be a string")
                message["reasoning_content"] = reasoning
        return messages


def replace_endpoints(server: Any, vocab_size: int) -> None:
    """Call it before the server's constructor, which makes routes of these methods."""
    host_chat, host_completion = server.openai_chat, server.openai_completion

    class WholeVocabulary:
        def to_sampling_params(self, **settings: Any) -> Any:
            """The tokenizer's size leaves out added tokens, so `logit_bias` could not name `</think>`."""
            return super().to_sampling_params(**settings | {"vocab_size": vocab_size})  # type: ignore[misc]

    class Chat(WholeVocabulary, _ChatWithReasoning):
        pass

    class Completion(WholeVocabulary, CompletionRequest):
        pass

    async def openai_chat(request: Chat, raw_request: Request) -> Response:
        with replies.chat_request():
            return await host_chat(request, raw_request)

    async def openai_completion(request: Completion, raw_request: Request) -> Response:
        return await host_completion(request, raw_request)

    server.openai_chat, server.openai_completion = openai_chat, openai_completion
