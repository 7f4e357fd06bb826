"""`/v1/completions` and `/v1/chat/completions`, whose replies are lists of choices."""

import itertools
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Any

from ....checkpoint.files import Json
from ..generation import Prompt, Token
from .conversation import prepare
from .engine import Choice, Engine, Job
from .reply_parser import Parsed
from .requests import BadRequest, ChatRequest, ChoicesRequest, CompletionRequest


class Choices(ABC):
    """One request, made ready to run. Its constructor raises `BadRequest`."""

    job: Job
    whole_object: str
    chunk_object: str

    def __init__(self, engine: Engine, request: ChoicesRequest, prefix: str) -> None:
        self.engine, self._request = engine, request
        self._heading = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": engine.name,
        }

    @abstractmethod
    def _whole(self, choice: Choice) -> Json: ...

    @abstractmethod
    def _latest(self, choice: Choice) -> Json:
        """What the last token added."""

    def _entry(self, choice: Choice, tokens: Sequence[Token]) -> Json:
        entry: Json = {"index": choice.index, "finish_reason": choice.finish_reason}
        return (
            entry | {"token_ids": [token.id for token in tokens]} if self._request.return_token_ids else entry
        )

    def whole(self, choices: Sequence[Choice]) -> Json:
        entries = [self._entry(choice, choice.tokens) | self._whole(choice) for choice in choices]
        return self._heading | {
            "object": self.whole_object,
            "choices": entries,
            "usage": self.job.usage(choices),
        }

    async def events(self) -> AsyncIterator[Json | str]:
        heading, finished = self._heading | {"object": self.chunk_object}, []
        wants_usage = self._request.stream_options.include_usage
        async for choice in self.engine.run(self.job):
            chunk = heading | {"choices": [self._entry(choice, choice.tokens[-1:]) | self._latest(choice)]}
            if choice.finish_reason:
                finished.append(choice)
                if not wants_usage:  # which would get a chunk of its own
                    chunk["usage"] = self.job.usage(finished)
            yield chunk
        if wants_usage:
            yield heading | {"choices": [], "usage": self.job.usage(finished)}
        yield "[DONE]"


class Completion(Choices):
    whole_object = chunk_object = "text_completion"

    def __init__(self, engine: Engine, request: CompletionRequest) -> None:
        super().__init__(engine, request, "cmpl")
        given: Any = request.prompt
        is_batch = isinstance(given, list) and given and not isinstance(given[0], int)
        prompts = [self._prompt(one) for one in (given if is_batch else [given])]
        sampling = [
            engine.sampling(request, one, "prompt", request.max_tokens, request.logprobs or 0)
            for one in prompts
        ]
        self.job = Job(request, prompts, sampling, request.n)
        self._wants_logprobs, self._sent = request.logprobs is not None, 0

    def _prompt(self, given: str | list[int]) -> Prompt:
        if isinstance(given, list):
            return Prompt(given)
        self.engine.refuse_huge(given, "prompt")
        return Prompt(self.engine.encode(given))

    def _logprobs(self, tokens: Sequence[Token], offset: int) -> Json | None:
        if not self._wants_logprobs:
            return None
        spell = self.engine.spell
        texts = [spell(token.id) for token in tokens]
        return {
            "tokens": texts,
            "token_logprobs": [token.logprob for token in tokens],
            # Where two tokens are spelled alike, the likelier one stands.
            "top_logprobs": [
                {spell(rival): value for rival, value in reversed(token.likeliest.items())}
                for token in tokens
            ],
            "text_offset": list(itertools.accumulate(map(len, texts[:-1]), initial=offset)),
        }

    def _whole(self, choice: Choice) -> Json:
        return {"text": choice.text, "logprobs": self._logprobs(choice.tokens, 0)}

    def _latest(self, choice: Choice) -> Json:
        sent, self._sent = self._sent, 0 if choice.finish_reason else len(choice.text)
        return {"text": choice.text[sent:], "logprobs": self._logprobs(choice.tokens[-1:], sent)}


class Chat(Choices):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, engine: Engine, request: ChatRequest) -> None:
        super().__init__(engine, request, "chatcmpl")
        if request.top_logprobs and not request.logprobs:
            raise BadRequest("top_logprobs", "it needs logprobs: true")
        functions = [tool.function for tool in request.tools]
        prompt, self._parser = prepare(
            engine, request, request.messages, functions, request.reasoning_effort, "messages"
        )
        limit = request.max_completion_tokens or request.max_tokens
        self.job = Job(
            request,
            [prompt],
            [engine.sampling(request, prompt, "messages", limit, request.top_logprobs)],
            request.n,
        )
        self._wants_logprobs, self._sent = request.logprobs, Parsed()

    def _described(self, token: int, logprob: float) -> Json:
        text = self.engine.spell(token)
        return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}

    def _logprobs(self, tokens: Sequence[Token]) -> Json | None:
        if not self._wants_logprobs:
            return None
        described = [
            self._described(token.id, token.logprob)
            | {"top_logprobs": [self._described(*rival) for rival in token.likeliest.items()]}
            for token in tokens
        ]
        return {"content": described}

    @staticmethod
    def _message(parsed: Parsed) -> Json:
        calls = [
            {"index": index, "id": f"call_{uuid.uuid4().hex}", "type": "function", "function": call._asdict()}
            for index, call in enumerate(parsed.calls)
        ]
        optional = {"reasoning_content": parsed.reasoning, "tool_calls": calls}
        return {"content": parsed.content} | {key: value for key, value in optional.items() if value}

    def _finish(self, choice: Choice, parsed: Parsed) -> Json:
        return {"finish_reason": "tool_calls"} if parsed.calls and choice.finish_reason == "stop" else {}

    def _whole(self, choice: Choice) -> Json:
        parsed = self._parser.parse(choice.text, finished=True)
        message = {"role": "assistant"} | self._message(parsed)
        return {"message": message, "logprobs": self._logprobs(choice.tokens)} | self._finish(choice, parsed)

    def _latest(self, choice: Choice) -> Json:
        sent, parsed = self._sent, self._parser.parse(choice.text, bool(choice.finish_reason))
        self._sent = Parsed() if choice.finish_reason else parsed
        delta = self._message(
            Parsed(parsed.reasoning[len(sent.reasoning) :], parsed.content[len(sent.content) :], parsed.calls)
        )
        if len(choice.tokens) == 1:
            delta["role"] = "assistant"
        return {"delta": delta, "logprobs": self._logprobs(choice.tokens[-1:])} | self._finish(choice, parsed)
