"""What a worker keeps of each running reply on the CPU, and what it reads back after a step."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .....sampling.constraint import ALL_ALLOWED, Constraint, mask_words
from .....sampling.sampler import Logprobs, Sampler
from .....sampling.settings import GREEDY, Sampling
from .attachment import attachment_of


@dataclass
class Reply:
    request_id: int
    slot: int
    sampling: Sampling
    constraint: Constraint | None = None
    drafts: Sequence[int] = ()
    """The draft tokens of its next step. With MTP and EAGLE3 they are known only under a constraint."""
    has_failed: bool = False

    @property
    def needs_reading_back(self) -> bool:
        return self.constraint is not None or self.sampling.logprobs is not None


class StepReport(NamedTuple):
    """What every pipeline stage must learn of a step. It travels with the host's own sampled tokens."""

    failed: frozenset[int] = frozenset()
    logprob_requests: Sequence[int] = ()
    logprobs: Logprobs | None = None


@dataclass
class _ReadBack:
    replies: Sequence[Reply]
    tokens: Tensor
    kept: Tensor
    next_drafts: Tensor | None
    event: Any = field(default_factory=lambda: torch.cuda.Event())


def _to_cpu(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True, copy=True)


class Replies:
    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self.idle = Reply(-1, sampler.idle_slot, GREEDY)
        self._by_slot: dict[int, Reply] = {}
        self._read_back: _ReadBack | None = None

    def start(self, request: Any) -> Reply:
        """Starts a reply at its prompt's last chunk, and returns the idle reply for any other chunk.

        A request that was paused comes back with its reply so far in its prompt.
        """
        attachment = attachment_of(request)
        if attachment is None or not (request.is_context_init_state and request.is_last_context_chunk):
            return self.idle
        sampling, slot = attachment.sampling, request.py_seq_slot
        reply = self._by_slot[slot] = Reply(request.py_request_id, slot, sampling)
        tokens, length = request.get_tokens(0), request.py_orig_prompt_len
        self.sampler.start(slot, sampling, tokens[:length], tokens[length:])
        if sampling.is_constrained:
            try:
                reply.constraint = Constraint(sampling, attachment.vocabulary)
                reply.has_failed = not all(map(reply.constraint.accept, tokens[length:]))
            except Exception:  # It would end the loop for every request.
                logging.getLogger(__name__).exception("a request's grammar could not be set up")
                reply.has_failed = True
        return reply

    def running(self, request: Any) -> Reply:
        return self._by_slot[request.py_seq_slot] if attachment_of(request) else self.idle

    def catch_up(self) -> None:
        """Gives each constraint the latest step's tokens. This waits for that step if it had a constraint."""
        read, self._read_back = self._read_back, None
        if read is None:
            return
        read.event.synchronize()
        rows = zip(read.replies, read.tokens.tolist(), read.kept.tolist(), strict=True)
        for row, (reply, tokens, kept) in enumerate(rows):
            if reply.constraint is None:
                continue
            reply.has_failed |= not all(map(reply.constraint.accept, tokens[:kept]))
            if read.next_drafts is not None:
                reply.drafts = read.next_drafts[row].tolist()
            if not reply.constraint.is_active:
                reply.constraint = None

    def masks(self, replies: Sequence[Reply], positions: int) -> Tensor | None:
        """Returns the masks, `[replies, positions, words]` on the CPU, or None if no reply is constrained."""
        if not any(reply.constraint for reply in replies):
            return None
        shape = (len(replies), positions, mask_words(self.sampler.vocab_size))
        masks = torch.full(shape, ALL_ALLOWED, dtype=torch.int32)
        for reply, own in zip(replies, masks.numpy(), strict=True):
            if reply.constraint:
                reply.constraint.fill_masks(own, reply.drafts)
                reply.has_failed |= not own[0].any()
        return masks

    def report(
        self,
        replies: Sequence[Reply],
        logits: Tensor,
        tokens: Tensor,
        kept: Tensor,
        next_drafts: Tensor | None = None,
    ) -> StepReport:
        """Starts the copies to the CPU. The tensors have a row for each reply, as `Sampler.sample`'s do."""
        if any(reply.constraint for reply in replies):
            drafts = None if next_drafts is None else _to_cpu(next_drafts)
            self._read_back = _ReadBack(replies, _to_cpu(tokens), _to_cpu(kept), drafts)
            self._read_back.event.record()
        failed = frozenset(reply.request_id for reply in replies if reply.has_failed)
        wanted = [reply.sampling.logprobs for reply in replies if reply.sampling.logprobs is not None]
        if not wanted:
            return StepReport(failed)
        logprobs = Logprobs.of(logits[..., : self.sampler.vocab_size], tokens, max(wanted))
        return StepReport(failed, [reply.request_id for reply in replies], Logprobs(*map(_to_cpu, logprobs)))
