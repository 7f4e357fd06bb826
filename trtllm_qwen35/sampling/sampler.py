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

from ..layers.sampling_tables import Tables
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


def adjusted(logits: Tensor, tables: Tables, slots: Tensor, drafts: Tensor) -> Tensor:
    added = torch.zeros_like(logits, dtype=torch.int32)
    added[:, 1:].scatter_(2, drafts.clamp_min(0).long()[..., None], 1)
    counts = tables.counts[slots, None] + added.cumsum(1, dtype=torch.int32)
    penalties = tables.settings[slots, None, 4:].split(1, dim=-1)
    return penalize(logits + tables.bias[slots, None], counts, tables.in_prompt[slots, None], *penalties)


def drawn(logits: Tensor, tables: Tables, slots: Tensor, candidates: int) -> Tensor:
    temperature, top_k, top_p, min_p = tables.settings[slots, None, :4].split(1, dim=-1)
    largest, greedy = logits.max(-1, keepdim=True)
    scaled = (logits - largest) / temperature.masked_fill(temperature == 0, 1)
    floor = min_p.log()
    if candidates:
        floor = floor.maximum(top_k_top_p_floor(scaled, top_k, top_p, candidates))
    offsets = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)[:, None]
    seeds, lengths = tables.seeds[slots, None, None], tables.lengths[slots, None, None]
    scores = scaled + gumbel_noise(seeds, lengths + offsets, logits.shape[2])
    winners = scores.masked_fill(scaled < floor, -torch.inf).argmax(-1, keepdim=True)
    return torch.where(temperature == 0, greedy, winners)[..., 0]


def accepted(tokens: Tensor, tables: Tables, slots: Tensor, drafts: Tensor, *, counts_tokens: bool) -> Tensor:
    kept = 1 + (tokens[:, :-1] == drafts).cumprod(1).sum(1, dtype=torch.int32)
    tables.lengths.index_add_(0, slots, kept)
    if counts_tokens:
        is_kept = torch.arange(tokens.shape[1], device=tokens.device) < kept[:, None]
        cells = slots[:, None] * tables.counts.shape[1] + tokens
        tables.counts.view(-1).index_add_(0, cells.flatten(), is_kept.flatten().int())
    return kept


class Sampler:
    """Each running reply has a slot. One more slot, `idle_slot`, serves the rows that pad a CUDA graph."""

    def __init__(self, slots: int, vocab_size: int, device: torch.device) -> None:
        self.idle_slot, self.vocab_size, self.device = slots, vocab_size, device
        settings = torch.tensor([self._row(GREEDY)] * (slots + 1), device=device)
        seeds, lengths = (torch.zeros(slots + 1, dtype=torch.int32, device=device) for _ in range(2))
        kinds = torch.float32, torch.int32, torch.bool
        by_token = (torch.zeros(slots + 1, vocab_size, dtype=kind, device=device) for kind in kinds)
        self.tables = Tables(settings, seeds, lengths, *by_token)

    def _top_k(self, sampling: Sampling) -> int:
        return sampling.top_k if 0 < sampling.top_k < self.vocab_size else self.vocab_size

    def _row(self, sampling: Sampling) -> list[float]:
        temperature = 0.0 if sampling.is_greedy else min(sampling.temperature, _LARGEST_FACTOR)
        repetition = min(max(sampling.repetition_penalty, 1 / _LARGEST_FACTOR), _LARGEST_FACTOR)
        filters = [self._top_k(sampling), sampling.top_p, sampling.min_p]
        return [temperature, *filters, repetition, sampling.presence_penalty, sampling.frequency_penalty]

    def _upload(self, values: Sequence[float], dtype: torch.dtype) -> Tensor:
        return to_device(torch.tensor(values, dtype=dtype, device="cpu"), self.device)

    def start(self, slot: int, sampling: Sampling, prompt: Sequence[int], reply: Sequence[int] = ()) -> None:
        """`reply` has the tokens so far of a request that was paused."""
        self.tables.settings[slot] = self._upload(self._row(sampling), torch.float32)
        self.tables.seeds[slot].fill_(zlib.crc32(str(sampling.seed).encode()) - 2**31)
        self.tables.lengths[slot].fill_(len(reply))
        for table in (self.tables.bias, self.tables.counts, self.tables.in_prompt):
            table[slot].zero_()
        if bias := sampling.logit_bias:
            values = self._upload(list(bias.values()), torch.float32)
            self.tables.bias[slot].index_copy_(0, self._upload(list(bias), torch.long), values)
        if sampling.repetition_penalty != 1:
            counted = self._upload(prompt[sampling.prompt_ignore_length :], torch.long)
            self.tables.in_prompt[slot].index_fill_(0, counted, True)
        if reply:
            tokens = self._upload(reply, torch.int32)
            self.tables.counts[slot].index_add_(0, tokens, torch.ones_like(tokens))

    def work_for(self, batch: Sequence[Sampling]) -> Work:
        drawing = [sampling for sampling in batch if not sampling.is_greedy]
        top_ks = [self._top_k(one) for one in drawing if one.top_p < 1 or self._top_k(one) < self.vocab_size]
        return Work(any(sampling.adjusts_logits for sampling in batch), bool(drawing), max(top_ks, default=0))

    @property
    def all_work(self) -> Work:
        return Work(adjusts=True, draws=True, candidates=self.vocab_size)

    def _choose(
        self, logits: Tensor, slots: Tensor, drafts: Tensor, masks: Tensor | None, work: Work
    ) -> Tensor:
        logits = logits[..., : self.vocab_size].float()
        if work.adjusts:
            logits = adjusted(logits, self.tables, slots, drafts)
        if masks is not None:
            logits = apply_masks(logits, masks)
        return (drawn(logits, self.tables, slots, work.candidates) if work.draws else logits.argmax(-1)).int()

    def _accept(self, tokens: Tensor, slots: Tensor, drafts: Tensor, work: Work) -> Tensor:
        return accepted(tokens, self.tables, slots, drafts, counts_tokens=work.adjusts)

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
        tokens = torch.cat(chosen) if len(chosen) > 1 else chosen[0]
        return tokens, self._accept(tokens, slots, drafts, work)
