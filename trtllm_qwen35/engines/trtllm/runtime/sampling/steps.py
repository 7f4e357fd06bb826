"""When a step's tokens are chosen: after the model, or with MTP and EAGLE3 inside it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .....sampling.constraint import ALL_ALLOWED, mask_words
from .....sampling.sampler import Sampler, to_device
from .replies import Replies, Reply, StepReport


class StepSampler(ABC):
    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self.replies = Replies(self.sampler)

    def _upload(self, values: Sequence[Any]) -> Tensor:
        return to_device(torch.tensor(values, dtype=torch.long), self.sampler.device)

    def _sample(self, replies: Sequence[Reply], logits: Tensor, drafts: Tensor) -> tuple[Tensor, Tensor]:
        """Outside a CUDA graph, only the work that these replies need is done."""
        masks = self.replies.masks(replies, logits.shape[1])
        return self.sampler.sample(
            logits,
            self._upload([reply.slot for reply in replies]),
            drafts,
            None if masks is None else to_device(masks, self.sampler.device),
            self.sampler.work_for([reply.sampling for reply in replies]),
        )

    def _rows(self, first_rows: Sequence[int], counts: Sequence[int], positions: int) -> Tensor:
        """Returns row indices, `[replies, positions]`. A reply with fewer rows of logits repeats its last."""
        spans = zip(first_rows, counts, strict=True)
        return self._upload([[first + min(j, count - 1) for j in range(positions)] for first, count in spans])

    @abstractmethod
    def after_step(
        self, scheduled: Any, outputs: dict[str, Tensor], prompt_rows: Sequence[int]
    ) -> StepReport:
        """Runs just before the host's sampler. `prompt_rows` has the bounds of each prompt's logits."""


class AfterModel(StepSampler):
    """Samples for plain decoding and n-gram drafts. A batch of plain greedy requests is left to the host."""

    def after_step(
        self, scheduled: Any, outputs: dict[str, Tensor], prompt_rows: Sequence[int]
    ) -> StepReport:
        self.replies.catch_up()
        prompts = zip(scheduled.context_requests, prompt_rows[1:], strict=True)
        batch = [(self.replies.start(request), end - 1) for request, end in prompts]
        row = prompt_rows[-1]
        for request in scheduled.generation_requests:
            reply = self.replies.running(request)
            batch.append((reply, row))
            reply.drafts = list(request.py_draft_tokens or ())
            row += 1 + len(reply.drafts)
        if not (batch := [entry for entry in batch if not entry[0].sampling.is_plain_argmax]):
            return StepReport()
        replies, first_rows = zip(*batch, strict=True)
        counts = [1 + len(reply.drafts) for reply in replies]
        rows = self._rows(first_rows, counts, max(counts))
        logits = outputs["logits"][rows]
        padded = [[*reply.drafts, *[-1] * (max(counts) - 1 - len(reply.drafts))] for reply in replies]
        tokens, kept = self._sample(replies, logits, self._upload(padded))
        # A repeated row takes the token of the row that it repeats.
        chosen = tokens.long().gather(1, rows - rows[:, :1])
        outputs["logits"].index_put_((rows, chosen), logits.new_full((), torch.finfo(logits.dtype).max))
        return self.replies.report(replies, logits, tokens, kept)


class InsideModel(StepSampler):
    """MTP and EAGLE3 accept tokens in the model's forward pass, which a CUDA graph may replay."""

    def __init__(self, sampler: Sampler, positions: int) -> None:
        super().__init__(sampler)
        slots, device = sampler.idle_slot, sampler.device
        self._positions = positions
        self._graph_slots = torch.full((slots,), self.sampler.idle_slot, device=device)
        shape = (slots, positions, mask_words(sampler.vocab_size))
        self._graph_masks = torch.full(shape, ALL_ALLOWED, dtype=torch.int32, device=device)
        self._graph_has_masks = self._in_graph = False

    def before_step(self, prompts: Sequence[Any], decodes: Sequence[Any], in_graph: bool) -> None:
        """Runs outside any CUDA graph, once the host has prepared the step."""
        self.replies.catch_up()
        self._prompts = [self.replies.start(request) for request in prompts]
        self._decodes = [self.replies.running(request) for request in decodes]
        # Host fault: it shows the draft the token chosen after a chunk, even where the prompt goes on.
        ends = [request.context_current_position + request.context_chunk_size for request in prompts]
        self._next_in_prompt = [
            request.get_token(0, end) if end < request.prompt_len else -1
            for request, end in zip(prompts, ends, strict=True)
        ]
        self._in_graph = in_graph
        if in_graph:
            self._fill_graph_inputs()

    def _fill_graph_inputs(self) -> None:
        count, device = len(self._decodes), self.sampler.device
        self._graph_slots[:count] = self._upload([reply.slot for reply in self._decodes])
        masks = self.replies.masks(self._decodes, self._positions)
        if self._graph_has_masks:
            self._graph_masks.fill_(ALL_ALLOWED)
        if masks is not None:
            self._graph_masks[:count] = to_device(masks, device)
        self._graph_has_masks = masks is not None

    def _first_tokens(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        tokens, kept = self._sample(self._prompts, logits[:, None], logits.new_empty(len(logits), 0))
        known = self._upload(self._next_in_prompt)[:, None]
        return torch.where(known < 0, tokens, known).int().repeat(1, self._positions), kept

    def _verified_tokens(self, logits: Tensor, draft_tokens: Tensor) -> tuple[Tensor, Tensor]:
        count = len(self._decodes)
        logits, drafts = logits.view(count, self._positions, -1), draft_tokens.view(count, -1)
        if not self._in_graph:
            return self._sample(self._decodes, logits, drafts)
        slots, masks = self._graph_slots[:count], self._graph_masks[:count]
        return self.sampler.sample(logits, slots, drafts, masks, self.sampler.all_work)

    def accept(self, logits: Tensor, draft_tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each request's tokens and their count, like the host's `sample_and_accept_draft_tokens`."""
        prompts = len(self._prompts)
        if not prompts:
            return self._verified_tokens(logits, draft_tokens)
        first = self._first_tokens(logits[:prompts])
        if not self._decodes:
            return first
        verified = self._verified_tokens(logits[prompts:], draft_tokens)
        return torch.cat((first[0], verified[0])), torch.cat((first[1], verified[1]))

    def after_step(
        self, scheduled: Any, outputs: dict[str, Tensor], prompt_rows: Sequence[int]
    ) -> StepReport:
        batch, prompts = [*self._prompts, *self._decodes], len(self._prompts)
        wanted = [index for index, reply in enumerate(batch) if reply.needs_reading_back or reply.has_failed]
        if not wanted:
            return StepReport()
        first_rows = [index + max(index - prompts, 0) * (self._positions - 1) for index in wanted]
        counts = [1 if index < prompts else self._positions for index in wanted]
        logits = outputs["logits"][self._rows(first_rows, counts, self._positions)]
        indices = self._upload(wanted)
        results = (outputs[name][indices] for name in ("new_tokens", "new_tokens_lens", "next_draft_tokens"))
        return self.replies.report([batch[index] for index in wanted], logits, *results)
