"""Generates one sequence, a token at a time."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import transformers

from ...findings import refusal


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    stop_tokens: Sequence[int]
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int = 0


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    with_media: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext


class Token(NamedTuple):
    id: int
    logprob: float
    """The model's own, before penalties and temperature."""
    likeliest: dict[int, float]


def require_finite(logits: torch.Tensor) -> None:
    if not logits.isfinite().all():
        fix = "test the checkpoint with `trtllm-qwen35 smoke --against`"
        raise refusal("logits-not-finite", "the model computed NaN or infinite logits", fix)


def _adjusted(logits: torch.Tensor, prompt: Prompt, reply: list[int], sampling: Sampling) -> torch.Tensor:
    """OpenAI's two penalties count the reply's tokens, and `repetition_penalty` the prompt's too."""
    if sampling.repetition_penalty != 1:
        penalize = transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)
        logits = penalize(torch.tensor([prompt.token_ids + reply]), logits[None])[0]
    counts = torch.tensor(reply, dtype=torch.long).bincount(minlength=len(logits))
    logits = logits - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
    logits[list(sampling.logit_bias)] += torch.tensor(list(sampling.logit_bias.values()))
    if len(reply) < sampling.min_tokens:
        logits[list(sampling.stop_tokens)] = -torch.inf
    return logits


def _choose(logits: torch.Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature == 0:
        return int(logits.argmax())
    filters = transformers.LogitsProcessorList()
    if sampling.top_k > 0:
        filters.append(transformers.TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1:
        filters.append(transformers.TopPLogitsWarper(sampling.top_p))
    if sampling.min_p > 0:
        filters.append(transformers.MinPLogitsWarper(sampling.min_p))
    scaled = (logits - logits.max()).double() / sampling.temperature
    kept = filters(None, scaled[None])[0]
    return int(kept.softmax(0).multinomial(1, generator=generator))


@torch.inference_mode()
def generate(model: Any, prompt: Prompt, sampling: Sampling, generator: torch.Generator) -> Iterator[Token]:
    """Ends with a stop token, or after `max_tokens`. Calls on one model must not overlap."""
    reply: list[int] = []
    new_tokens, cache = prompt.token_ids, None
    with prompt.with_media():
        while len(reply) < sampling.max_tokens:
            inputs = torch.tensor([new_tokens], device=model.device)
            output = model(input_ids=inputs, past_key_values=cache, use_cache=True, logits_to_keep=1)
            logits, cache = output.logits[0, -1].float().cpu(), output.past_key_values
            require_finite(logits)
            chosen = _choose(_adjusted(logits, prompt, reply, sampling), sampling, generator)
            logprobs = logits.log_softmax(0)
            values, ids = logprobs.topk(sampling.top_logprobs)
            yield Token(
                chosen, float(logprobs[chosen]), dict(zip(ids.tolist(), values.tolist(), strict=True))
            )
            if chosen in sampling.stop_tokens:
                return
            new_tokens = [chosen]
            reply.append(chosen)
