"""`/v1/completions`."""

import itertools
from typing import Annotated, Any

from ...checkpoint.files import Json
from ..errors import BadRequest
from ..fields import TokenId, TopLogprobs, refused
from ..prompts import Replies
from ..reply import Delta
from ..service import Service
from .choices import Choices, ChoicesFields
from .exchange import described_tokens

_MOST_REPLIES = 2048


class CompletionRequest(ChoicesFields):
    prompt: str | list[TokenId] | list[str] | list[list[TokenId]]
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True
    detokenize: bool = True
    """Without it, a choice has token ids and no text."""
    suffix: Annotated[str, refused("this server does not fill in the middle")] = ""
    return_context_logits: Annotated[
        bool, refused("they take a megabyte a token; ask `LLM.generate` for them in Python")
    ] = False


class Completion(Choices):
    form = CompletionRequest
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, request: CompletionRequest) -> None:
        super().__init__(service, request, "cmpl")
        if request.echo and request.logprobs is not None:
            message = "this server gives no logprobs for the prompt; leave out echo or logprobs"
            raise BadRequest("echo", message)
        given: Any = request.prompt
        batch = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
        if len(batch) * request.n > _MOST_REPLIES:
            raise BadRequest("prompt", f"a request may ask for {_MOST_REPLIES} replies at most")
        prompts = [service.prompts.tokenized(one, request, "prompt") for one in batch]
        replies = Replies(request.max_tokens, request.n, request.logprobs)
        output_format = request.response_format.output_format()
        self.job = service.prompts.completion_job(request, prompts, replies, output_format)
        self._request, self._wants_ids = request, request.return_token_ids or not request.detokenize
        self._offsets = [0] * len(self.job.generations)
        self._echoes = [""] * len(batch)
        if request.echo:
            self._echoes = [one if isinstance(one, str) else service.vocabulary.decode(one) for one in batch]

    def _logprobs(self, delta: Delta) -> Json:
        tokens = described_tokens(self._service, delta)
        lengths = (len(token["token"]) for token in tokens)
        *offsets, self._offsets[delta.reply] = itertools.accumulate(
            lengths, initial=self._offsets[delta.reply]
        )
        return {
            "tokens": [token["token"] for token in tokens],
            "token_logprobs": [token["logprob"] for token in tokens],
            # Where two tokens are spelled alike, the likelier one stands.
            "top_logprobs": [
                {rival["token"]: rival["logprob"] for rival in reversed(token["top_logprobs"])}
                for token in tokens
            ],
            "text_offset": offsets,
        }

    def _fields(self, delta: Delta, *, is_first: bool, is_chunk: bool) -> Json:
        echo = self._echoes[delta.reply // self._request.n] if is_first else ""
        return {
            "text": echo + "".join(piece.text for piece in delta.pieces) if self._request.detokenize else "",
            "logprobs": None if self._request.logprobs is None else self._logprobs(delta),
        }
