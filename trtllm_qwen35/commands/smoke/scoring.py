"""A server's replies under the reference: one teacher-forced pass for all of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ...findings import refusal
from .packing import Packing, pack
from .prompts import Prompter
from .reference import Reference
from .report import Divergence
from .samples import TOP_LOGPROBS, Sample

_RIVALS = 8


@dataclass(frozen=True)
class Scored:
    sample: Sample
    gaps: tuple[float, ...]
    """The gap of each token that could be scored, and then that of the stop."""
    top_k: tuple[dict[int, float], ...]
    """At each of those places, the reference's best few tokens in order, with their gaps."""
    logprobs: tuple[tuple[float, ...], ...]
    """The reference's log-probabilities at each of those places, in the order of `Sample.logprobs`."""
    unscored: int
    best_logprobs: tuple[float, ...]
    """The log-probability of the reference's own choice at each of those places."""

    def best(self, place: int) -> int:
        return next(iter(self.top_k[place]))


def _may_be_misread(sample: Sample, place: int, candidates: Sequence[int], prompter: Prompter) -> bool:
    """Could the server have chosen one of these better tokens, and still have sent this text?

    It could if the token spells how the text goes on, or is one that servers leave out of their text.
    """
    if sample.exact:
        return False
    rest = prompter.decode(*sample.tokens[place:])
    stops = prompter.stops if sample.prompt.is_turn else []  # Going past the end of a turn is a fault.
    spelled = (
        prompter.decode(candidate, special=False) for candidate in candidates if candidate not in stops
    )
    counted = sample.answer.completion_tokens
    may_hide = counted is None or counted > len(sample.tokens) + sample.dropped + sample.ended
    for text in spelled:
        whole = text.rstrip("\ufffd")  # a token may end inside a character
        if whole == text and (rest.startswith(text) if text else may_hide):
            return True
        if whole != text and rest.startswith(whole) and not rest[len(whole) : len(whole) + 1].isascii():
            return True
    return False


def _score(sample: Sample, logits: Iterator[torch.Tensor], prompter: Prompter) -> Scored:
    gaps, top_k, logprobs, best, readable = [], [], [], [], True
    count = len(sample.tokens) + sample.ended
    for place, row in zip(range(count), logits, strict=False):
        if not row.isfinite().all():
            fix = "export the checkpoint again: a weight or a scale is damaged"
            raise refusal("logits-not-finite", "the reference computed NaN or infinite logits", fix)
        chosen = row[[sample.tokens[place]] if place < len(sample.tokens) else prompter.stops or [0]].max()
        values, tokens = row.topk(min(_RIVALS, len(row)))
        # From a misread token on, the reference would see another context than the server did.
        readable = readable and not _may_be_misread(sample, place, tokens[values > chosen].tolist(), prompter)
        if readable:
            spread = row.std().clamp(min=1e-6)
            gaps.append(float((values[0] - chosen) / spread))
            top_k.append(dict(zip(tokens.tolist(), ((values[0] - values) / spread).tolist(), strict=True)))
            logprobs.append(
                tuple((torch.cat((chosen[None], values[1:TOP_LOGPROBS])) - row.logsumexp(0)).tolist())
            )
            best.append(float(values[0] - row.logsumexp(0)))
    unscored = count - len(gaps) + sample.dropped
    return Scored(sample, tuple(gaps), tuple(top_k), tuple(logprobs), unscored, tuple(best))


def pack_replies(samples: Sequence[Sample]) -> tuple[Packing, list[torch.Tensor]]:
    """Returns the packing, and for each reply the rows whose logits choose its tokens and then its stop."""
    packing = pack((*sample.prompt.ids, *sample.tokens) for sample in samples)
    wanted = [
        rows[len(sample.prompt.ids) - 1 :][: len(sample.tokens) + sample.ended]
        for sample, rows in zip(samples, packing.rows, strict=True)
    ]
    return packing, wanted


def _logits(model: Reference, samples: Sequence[Sample]) -> Iterator[torch.Tensor]:
    packing, wanted = pack_replies(samples)
    for run in model.logits(model.final_states(packing)[torch.cat(wanted)]):
        yield from run


def score(reference: Reference, samples: Sequence[Sample], prompter: Prompter) -> list[Scored]:
    logits = _logits(reference, samples)
    return [_score(sample, logits, prompter) for sample in samples]


def all_gaps(replies: Sequence[Scored]) -> list[float]:
    return [gap for scored in replies for gap in scored.gaps]


def logprob_errors(replies: Sequence[Scored]) -> torch.Tensor:
    """Each log-probability that the server gave, less the reference's. Empty if it gave none."""
    places = (
        place for scored in replies for place in zip(scored.sample.logprobs, scored.logprobs, strict=False)
    )
    return torch.tensor([given - own for place in places for given, own in zip(*place, strict=False)])


def gaps_of_rounding(rounded: Sequence[Scored], replies: Sequence[Scored]) -> list[float]:
    """The gaps of the tokens that the rounded reference chooses, at the same places of the same replies."""
    return [
        top_k.get(theirs.best(place), max(top_k.values()))
        for theirs, scored in zip(rounded, replies, strict=True)
        for place, top_k in enumerate(scored.top_k[: len(theirs.top_k)])
    ]


def divergence(scored: Scored, place: int, prompter: Prompter) -> Divergence:
    tokens = scored.sample.tokens
    token = prompter.decode(tokens[place]) if place < len(tokens) else "(the end)"
    expected = prompter.decode(scored.best(place))
    return Divergence(scored.sample.prompt.label, place, token, expected, scored.gaps[place])
