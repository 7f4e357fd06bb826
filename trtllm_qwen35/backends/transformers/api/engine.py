"""One model behind the API. It serves one request at a time, in the order of arrival."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from starlette.concurrency import iterate_in_threadpool

from ....checkpoint import Checkpoint
from ....checkpoint.files import Json, read_optional_json
from ..chat import stop_tokens
from ..generation import Prompt, Sampling, Token, generate
from ..vision import ImageReader
from .reply_parser import without_unfinished
from .requests import BadRequest, Request

DEFAULT_MAX_TOKENS = 1024
_DEFAULTS_FROM_THE_CHECKPOINT = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_SLICE_CHARACTERS, _TOKENS_ADDED_BY_A_CUT = 1 << 16, 16


@dataclass
class Choice:
    """A reply so far."""

    index: int
    tokens: list[Token] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None


@dataclass(frozen=True)
class Job:
    request: Request
    prompts: Sequence[Prompt]
    sampling: Sequence[Sampling]
    """For each prompt."""
    copies: int = 1

    def usage(self, choices: Sequence[Choice]) -> Json:
        read = sum(len(prompt.token_ids) for prompt in self.prompts)
        written = sum(len(choice.tokens) for choice in choices)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


class Engine:
    def __init__(
        self, name: str, checkpoint: Checkpoint, model: Any, tokenizer: Any, images: ImageReader | str
    ) -> None:
        """`images` is a reader, or the reason why there is none."""
        self.name, self.tokenizer, self.images = name, tokenizer, images
        self.model, self._config, self.turn = model, checkpoint.config, asyncio.Lock()
        self._stop_tokens = stop_tokens(checkpoint.stop_token_ids, tokenizer)
        saved = read_optional_json(checkpoint.folder / "generation_config.json")
        self._defaults = {key: saved[key] for key in _DEFAULTS_FROM_THE_CHECKPOINT if saved.get(key)}

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def spell(self, token: int) -> str:
        return self.tokenizer.decode([token], clean_up_tokenization_spaces=False)

    def refuse_huge(self, text: str, field: str) -> None:
        """Counts a slice at a time, since encoding megabytes takes seconds."""
        tokens = 0
        for end in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
            tokens += len(self.encode(text[end - _SLICE_CHARACTERS : end])) - _TOKENS_ADDED_BY_A_CUT
            self.room_after(tokens, field)

    def room_after(self, prompt_tokens: int, field: str) -> int:
        context = self._config.max_position_embeddings
        if prompt_tokens >= context:
            raise BadRequest(field, f"the prompt leaves no room in the model's context of {context} tokens")
        return context - prompt_tokens

    def sampling(
        self, request: Request, prompt: Prompt, field: str, max_tokens: int | None, top_logprobs: int = 0
    ) -> Sampling:
        """`field` is the one that the prompt came from."""
        if not prompt.token_ids:
            raise BadRequest(field, "the prompt has no tokens")
        given = {
            field: prompt.token_ids,
            "logit_bias": list(request.logit_bias),
            "stop_token_ids": request.stop_token_ids,
        }
        for name, ids in given.items():
            if max(ids, default=0) >= self._config.vocab_size:
                raise BadRequest(name, f"token {max(ids)} is not among the model's {self._config.vocab_size}")
        asked = request.model_dump(include=set(_DEFAULTS_FROM_THE_CHECKPOINT), exclude_none=True)
        wanted = max_tokens or max(DEFAULT_MAX_TOKENS, request.min_tokens)
        if request.min_tokens > wanted:
            raise BadRequest("min_tokens", f"it is above the reply's limit of {wanted}")
        return Sampling(
            max_tokens=min(wanted, self.room_after(len(prompt.token_ids), field)),
            stop_tokens=request.stop_token_ids + ([] if request.ignore_eos else self._stop_tokens),
            min_tokens=request.min_tokens,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            logit_bias=request.logit_bias,
            top_logprobs=top_logprobs,
            **self._defaults | asked,
        )

    def _add(self, choice: Choice, token: Token, sampling: Sampling, stops: Sequence[str]) -> None:
        """The text only ever grows: what a later token could change is held back."""
        choice.tokens.append(token)
        ids = [one.id for one in choice.tokens if one.id not in sampling.stop_tokens]
        text = self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        ends = [text.find(stop, len(choice.text)) for stop in stops]
        if max(ends, default=-1) >= 0 and len(choice.tokens) > sampling.min_tokens:
            choice.text, choice.finish_reason = text[: min(end for end in ends if end >= 0)], "stop"
        elif token.id in sampling.stop_tokens:
            choice.text, choice.finish_reason = text, "stop"
        elif len(choice.tokens) == sampling.max_tokens:
            choice.text, choice.finish_reason = text, "length"
        else:
            choice.text = without_unfinished(text.rstrip("\ufffd"), stops)

    async def run(self, job: Job) -> AsyncIterator[Choice]:
        """Yields each choice after each of its tokens."""
        request, generator = job.request, torch.Generator()
        generator.manual_seed(generator.seed() if request.seed is None else request.seed)
        stops = [request.stop] if isinstance(request.stop, str) else request.stop
        async with self.turn:
            for index in range(len(job.prompts) * job.copies):
                prompt, sampling = job.prompts[index // job.copies], job.sampling[index // job.copies]
                choice, tokens = Choice(index), generate(self.model, prompt, sampling, generator)
                with contextlib.closing(tokens):  # type: ignore[type-var]
                    async for token in iterate_in_threadpool(tokens):
                        self._add(choice, token, sampling, stops)
                        yield choice
                        if choice.finish_reason:
                            break
