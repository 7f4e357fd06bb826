"""Generates one sequence, a token at a time."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ....api.errors import DeadEnd
from ....api.generator import Generation, Output, Token
from ....findings import refusal
from ....sampling.constraint import ALL_ALLOWED, Constraint, mask_words
from ....sampling.sampler import Logprobs, Sampler
from ....sampling.settings import Sampling
from ....sampling.vocabulary import VocabularySource
from .conversation import Conversation, forward


def require_finite(logits: torch.Tensor) -> None:
    if not logits.isfinite().all():
        fix = "export the checkpoint again: a weight or a scale is damaged, or overflows its dtype"
        raise refusal("logits-not-finite", "the model computed NaN or infinite logits", fix)


class _ReplySampler:
    """The sampler of the host's backends, on the CPU and for one reply."""

    def __init__(self, sampling: Sampling, prompt: list[int], vocabulary: VocabularySource) -> None:
        self._sampling, self._sampler = sampling, Sampler(1, vocabulary.size, torch.device("cpu"))
        self._sampler.start(0, sampling, prompt)
        self._constraint = Constraint(sampling, vocabulary) if sampling.is_constrained else None

    def _mask(self) -> torch.Tensor | None:
        if self._constraint is None:
            return None
        masks = torch.full((1, 1, mask_words(self._sampler.vocab_size)), ALL_ALLOWED, dtype=torch.int32)
        self._constraint.fill_masks(masks[0].numpy(), ())
        return masks

    def choose(self, logits: torch.Tensor) -> Token:
        slots, no_drafts = torch.tensor([0]), torch.empty(1, 0)
        work = self._sampler.work_for([self._sampling])
        token = self._sampler.sample(logits[None, None], slots, no_drafts, self._mask(), work)[0][0, 0]
        if self._constraint and not self._constraint.accept(int(token)):
            raise DeadEnd
        if self._sampling.logprobs is None:
            return Token(int(token))
        found = Logprobs.of(logits, token, self._sampling.logprobs)
        likeliest = zip(found.top_tokens.tolist(), found.top_values.tolist(), strict=True)
        return Token(int(token), float(found.chosen), list(likeliest))


def _read_prompt(model: Any, generation: Generation, conversation: Conversation | None) -> tuple[Any, int]:
    tokens, with_media = generation.prompt
    if conversation and with_media:  # The tokens of all images look alike.
        conversation.forget()
    elif conversation:
        return conversation.read(tokens, generation.cache_salt)
    return forward(model, tokens, None), 0


@torch.inference_mode()
def generate(
    model: Any, generation: Generation, vocabulary: VocabularySource, conversation: Conversation | None = None
) -> Iterator[Output]:
    """Yields outputs until a stop token or `max_tokens`. Calls on one model must not overlap."""
    sampler = _ReplySampler(generation.sampling, generation.prompt.token_ids, vocabulary)
    with (generation.prompt.media or contextlib.nullcontext)():
        output, reused = _read_prompt(model, generation, conversation)
        for steps in range(1, generation.max_tokens + 1):
            logits = output.logits[0, -1].float().cpu()
            require_finite(logits)
            token = sampler.choose(logits)
            yield Output([token], steps, reused)
            if token.id in generation.sampling.stop_tokens or steps == generation.max_tokens:
                return
            output = forward(model, [token.id], output.past_key_values)
