"""Temperature, top-k and top-p for MTP and EAGLE3, whose tokens the host chooses inside the model.

Host faults: it takes the largest logit whatever the request asks. Its `allow_advanced_sampling`, where it
exists, is greedy unless a temperature is given, and has its seed fixed by the capture of a CUDA graph.

Here a token is drawn for each position and given the largest logit. The host accepts a draft token only if it
is that token, so replies have the distribution that they have without speculation.
"""

import random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..steps import Step, upload

_ALL_TOKENS = 1 << 24  # float32 holds every smaller whole number exactly
_ROWS_AT_ONCE = 32  # each takes about 7 MiB to sort


class _Row(NamedTuple):
    temperature: float = 1.0
    top_k: int = 1
    top_p: float = 1.0
    draw: float = 0.0
    """Uniform, from 0 to 1."""
    forced_token: int = -1


def _settings_of(request: Any) -> _Row:
    config = request.sampling_config
    given = [value[0] if value else None for value in (config.temperature, config.top_k, config.top_p)]
    temperature, top_k, top_p = given
    if given == [None, None, None] or temperature == 0 or top_p == 0:
        return _Row()
    return _Row(temperature or 1.0, top_k or _ALL_TOKENS, top_p or 1.0)


def _choose(logits: Tensor, rows: Tensor) -> None:
    temperature, top_k, top_p, draw, forced_token = rows[:, :, None].unbind(1)
    ordered, tokens = logits.sort(descending=True, stable=True)
    largest, ranks = ordered[:, :1], torch.arange(logits.shape[1], device=logits.device)
    scaled = ((ordered - largest) / temperature).masked_fill_(ranks >= top_k, -torch.inf)
    cumulative = scaled.softmax(-1).cumsum_(-1)
    last = torch.searchsorted(cumulative, top_p.contiguous()).clamp_max_(logits.shape[1] - 1)
    rank = torch.searchsorted(cumulative, draw * cumulative.gather(1, last)).minimum(last)
    chosen = torch.where(forced_token < 0, tokens.gather(1, rank), forced_token.long())
    logits.scatter_(1, chosen, largest + largest.abs() + 1)


class Sampler:
    def __init__(self, sequences: int, tokens: int, device: torch.device) -> None:
        self._tokens = tokens
        self._rows = torch.tensor([_Row()] * sequences * tokens, dtype=torch.float32, device=device)
        self._random = random.Random(0)  # the ranks must draw the same tokens

    def _drawn(self, row: _Row) -> _Row:
        return row._replace(draw=self._random.random())

    def _prompt_row(self, request: Any) -> _Row:
        end = request.context_current_position + request.context_chunk_size
        if end < request.py_prompt_len:
            # Host fault: it shows the draft the token chosen here, even where the prompt goes on.
            return _Row(forced_token=request.get_token(0, end))
        return self._drawn(_settings_of(request))

    def prepare(self, step: Step) -> None:
        rows = [self._prompt_row(request) for request in step.prompts]
        for settings in map(_settings_of, step.decodes):
            rows += [self._drawn(settings) for _ in range(self._tokens)]
        upload(self._rows, torch.tensor(rows, dtype=torch.float32))

    def choose(self, logits: Tensor) -> None:
        """In place. Each row of `logits` is one of the prepared step's."""
        for some, rows in zip(
            logits.split(_ROWS_AT_ONCE), self._rows[: len(logits)].split(_ROWS_AT_ONCE), strict=True
        ):
            _choose(some, rows)
