"""Samples a batch of replies, each with its draft tokens.

A token is drawn for every position as if the drafts before it had been accepted, and a draft is accepted only
if it is the token that was drawn. So replies have the distribution that they have without speculation.

What a step needs of the previous one stays on the device, because with overlapped steps the CPU learns a
reply's tokens one step late.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .logits import apply_masks, gumbel_noise, penalize, top_k_top_p_floor
from .settings import GREEDY, Sampling

_ROWS_AT_ONCE = 32  # A row takes about 10 MiB of temporary memory.
_LARGEST_FACTOR = 1e6  # A larger temperature or penalty changes nothing more, and could overflow.


class Work(NamedTuple):
    """The stages that a batch needs. A CUDA graph must hold them all."""

    adjusts: bool
    draws: bool
    candidates: int
    """The largest `top_k` among the replies that filter, or 0 if none does."""


class Logprobs(NamedTuple):
    """The model's own log-probabilities, before any bias, penalty or temperature."""

    chosen: Tensor
    ranks: Tensor
    top_values: Tensor
    top_tokens: Tensor

    @classmethod
    def of(cls, logits: Tensor, tokens: Tensor, top: int) -> "Logprobs":
        logprobs = logits.float().log_softmax(-1)
        chosen = logprobs.gather(-1, tokens.long()[..., None])
        return cls(chosen[..., 0], (logprobs > chosen).sum(-1) + 1, *logprobs.topk(top))


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """A copy from pinned memory does not wait for the device's earlier work."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values


class Sampler:
    """Each running reply has a slot. One more slot, `idle_slot`, serves the rows that pad a CUDA graph."""

    def __init__(self, slots: int, vocab_size: int, device: torch.device) -> None:
        self.idle_slot, self.vocab_size, self.device = slots, vocab_size, device
        self._settings = torch.tensor([self._row(GREEDY)] * (slots + 1), device=device)
        self._seeds, self._lengths = torch.zeros(2, slots + 1, dtype=torch.int32, device=device)
        self._bias = torch.zeros(slots + 1, vocab_size, device=device)
        self._counts = torch.zeros_like(self._bias, dtype=torch.int32)
        self._in_prompt = torch.zeros_like(self._bias, dtype=torch.bool)

    def _top_k(self, sampling: Sampling) -> int:
        return sampling.top_k if 0 < sampling.top_k < self.vocab_size else self.vocab_size

    def _row(self, sampling: Sampling) -> list[float]:
        temperature = 0.0 if sampling.is_greedy else min(sampling.temperature, _LARGEST_FACTOR)
        repetition = min(max(sampling.repetition_penalty, 1 / _LARGEST_FACTOR), _LARGEST_FACTOR)
        filters = [self._top_k(sampling), sampling.top_p, sampling.min_p]
        return [temperature, *filters, repetition, sampling.presence_penalty, sampling.frequency_penalty]

    def _upload(self, values: Sequence[float], dtype: torch.dtype) -> Tensor:
        return to_device(torch.tensor(values, dtype=dtype), self.device)

    def start(self, slot: int, sampling: Sampling, prompt: Sequence[int], reply: Sequence[int] = ()) -> None:
        """`reply` has the tokens so far of a request that was paused."""
        self._settings[slot] = self._upload(self._row(sampling), torch.float32)
        self._seeds[slot].fill_(zlib.crc32(str(sampling.seed).encode()) - 2**31)
        self._lengths[slot].fill_(len(reply))
        for table in (self._bias, self._counts, self._in_prompt):
            table[slot].zero_()
        if bias := sampling.logit_bias:
            values = self._upload(list(bias.values()), torch.float32)
            self._bias[slot].index_copy_(0, self._upload(list(bias), torch.long), values)
        if sampling.repetition_penalty != 1:
            counted = self._upload(prompt[sampling.prompt_ignore_length :], torch.long)
            self._in_prompt[slot].index_fill_(0, counted, True)
        if reply:
            tokens = self._upload(reply, torch.int32)
            self._counts[slot].index_add_(0, tokens, torch.ones_like(tokens))

    def work_for(self, batch: Sequence[Sampling]) -> Work:
        drawn = [sampling for sampling in batch if not sampling.is_greedy]
        top_ks = [self._top_k(one) for one in drawn if one.top_p < 1 or self._top_k(one) < self.vocab_size]
        return Work(any(sampling.adjusts_logits for sampling in batch), bool(drawn), max(top_ks, default=0))

    @property
    def all_work(self) -> Work:
        return Work(adjusts=True, draws=True, candidates=self.vocab_size)

    def _adjusted(self, logits: Tensor, slots: Tensor, drafts: Tensor) -> Tensor:
        added = torch.zeros_like(logits, dtype=torch.int32)
        added[:, 1:].scatter_(2, drafts.clamp_min(0).long()[..., None], 1)
        counts = self._counts[slots, None] + added.cumsum(1, dtype=torch.int32)
        penalties = self._settings[slots, None, 4:].split(1, dim=-1)
        return penalize(logits + self._bias[slots, None], counts, self._in_prompt[slots, None], *penalties)

    def _drawn(self, logits: Tensor, slots: Tensor, candidates: int) -> Tensor:
        temperature, top_k, top_p, min_p = self._settings[slots, None, :4].split(1, dim=-1)
        largest, greedy = logits.max(-1, keepdim=True)
        scaled = (logits - largest) / temperature.masked_fill(temperature == 0, 1)
        floor = min_p.log()
        if candidates:
            floor = floor.maximum(top_k_top_p_floor(scaled, top_k, top_p, candidates))
        offsets = torch.arange(logits.shape[1], dtype=torch.int32, device=self.device)[:, None]
        seeds, lengths = self._seeds[slots, None, None], self._lengths[slots, None, None]
        scores = scaled + gumbel_noise(seeds, lengths + offsets, self.vocab_size)
        drawn = scores.masked_fill(scaled < floor, -torch.inf).argmax(-1, keepdim=True)
        return torch.where(temperature == 0, greedy, drawn)[..., 0]

    def _choose(
        self, logits: Tensor, slots: Tensor, drafts: Tensor, masks: Tensor | None, work: Work
    ) -> Tensor:
        logits = logits[..., : self.vocab_size].float()
        if work.adjusts:
            logits = self._adjusted(logits, slots, drafts)
        if masks is not None:
            logits = apply_masks(logits, masks)
        return self._drawn(logits, slots, work.candidates) if work.draws else logits.argmax(-1)

    def sample(
        self, logits: Tensor, slots: Tensor, drafts: Tensor, masks: Tensor | None, work: Work
    ) -> tuple[Tensor, Tensor]:
        """Returns each reply's tokens, `[replies, positions]`, and how many of them it keeps. Both are int32.

        `logits` is `[replies, positions, vocabulary]` and is not changed. `masks` has a mask for each of its
        rows. `drafts` is `[replies, positions - 1]`, with -1 where a reply has fewer.
        """
        replies, positions = logits.shape[:2]
        step = max(_ROWS_AT_ONCE // positions, 1)
        parts = [slice(first, first + step) for first in range(0, replies, step)]
        chosen = [
            self._choose(
                logits[part], slots[part], drafts[part], None if masks is None else masks[part], work
            )
            for part in parts
        ]
        tokens = torch.cat(chosen).int()
        kept = 1 + (tokens[:, :-1] == drafts).cumprod(1).sum(1, dtype=torch.int32)
        self._lengths.index_add_(0, slots, kept)
        if work.adjusts:
            is_kept = torch.arange(positions, device=self.device) < kept[:, None]
            cells = slots[:, None] * self.vocab_size + tokens
            self._counts.view(-1).index_add_(0, cells.flatten(), is_kept.flatten().int())
        return tokens, kept
