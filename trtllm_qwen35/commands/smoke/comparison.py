"""Measures an export and the plain rounding of its base against that base, token by token."""

import collections
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from ...checkpoint.layout import LM_HEAD
from .packing import Packing
from .reference import Reference
from .report import Interval, Perplexity

_RUN, _RESAMPLES = 16, 1000
_TAIL = 0.99


def _errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Returns each token's relative error, as a real model's first token is a thousand times the others."""
    sizes = expected.norm(dim=-1)
    return (actual - expected).norm(dim=-1) / sizes.clamp(min=1e-3 * sizes.mean() + 1e-12)


@dataclass
class Figures:
    """One model's measurements against the base. Each list has a value for each token."""

    module_errors: dict[str, list[float]] = field(default_factory=lambda: collections.defaultdict(list))
    kl: list[float] = field(default_factory=list)
    same_best: list[float] = field(default_factory=list)
    loss: list[float] = field(default_factory=list)
    """`loss` and `base_loss` cover only the tokens that another token follows."""
    base_loss: list[float] = field(default_factory=list)

    def mean_errors(self) -> dict[str, float]:
        return {name: sum(errors) / len(errors) for name, errors in self.module_errors.items()}

    def add_logits(self, logits: torch.Tensor, base_logits: torch.Tensor, following: Sequence[int]) -> None:
        q, p = logits.log_softmax(0), base_logits.log_softmax(0)
        self.kl.append(float(p.exp() @ (p - q)))
        self.same_best.append(float(q.argmax() == p.argmax()))
        self.loss += (-q[list(following)]).tolist()
        self.base_loss += (-p[list(following)]).tolist()


def _following(packing: Packing) -> Iterator[list[int]]:
    """The tokens that come after each row. Sequences with a common beginning share rows."""
    after: list[set[int]] = [set() for _ in packing.tokens]
    for rows in packing.rows:
        for row, token in zip(rows.tolist(), packing.tokens[rows[1:]].tolist(), strict=False):
            after[row].add(token)
    return map(sorted, after)


def measure(models: dict[Reference, Figures], base: Reference, packing: Packing) -> None:
    """Adds to each model's figures.

    A module also runs on the base's input, so that its error is its own and does not grow with depth.
    """
    theirs, states = base.embed(packing), {model: model.embed(packing) for model in models}
    for model, figures in models.items():
        figures.module_errors["model.embed_tokens"] += _errors(states[model], theirs).tolist()
    for block in base.blocks():
        expected = base.output(block, theirs, packing)
        for model, figures in models.items():
            own, given = model.output(block, torch.cat((states[model], theirs)), packing.twice()).chunk(2)
            figures.module_errors[str(block)] += _errors(given, expected).tolist()
            states[model] += own
        theirs += expected
    for model, figures in models.items():
        following = _following(packing)
        for own, given, expected in zip(
            model.logits(states[model]), model.logits(theirs), base.logits(theirs), strict=True
        ):
            figures.module_errors[LM_HEAD] += _errors(given, expected).tolist()
            for logits, base_logits in zip(own, expected, strict=True):
                figures.add_logits(logits, base_logits, next(following))


def _with_interval(
    values: Sequence[float], statistic: Callable[[torch.Tensor], torch.Tensor]
) -> tuple[float, Interval]:
    """Returns a statistic and its 95% interval. It resamples runs, as neighbours are not independent."""
    given, generator = torch.tensor(values, dtype=torch.float64), torch.Generator().manual_seed(0)
    starts = torch.randint(len(given), (_RESAMPLES, len(given) // _RUN + 1, 1), generator=generator)
    draws = (given[(runs + torch.arange(_RUN)).flatten() % len(given)] for runs in starts)
    resampled = torch.stack([statistic(draw) for draw in draws])
    return float(statistic(given)), (float(resampled.quantile(0.025)), float(resampled.quantile(0.975)))


def mean_of(values: Sequence[float]) -> tuple[float, Interval]:
    return _with_interval(values, torch.mean)


def tail_of(values: Sequence[float]) -> tuple[float, Interval]:
    return _with_interval(values, lambda sample: sample.quantile(_TAIL))


def perplexity_of(figures: Figures) -> Perplexity:
    extra_loss = [own - base for own, base in zip(figures.loss, figures.base_loss, strict=True)]
    (export, export_interval), (base, base_interval), (_, ratio_interval) = (
        _with_interval(losses, lambda sample: sample.mean().exp())
        for losses in (figures.loss, figures.base_loss, extra_loss)
    )
    return Perplexity(export, base, export_interval, base_interval, ratio_interval)
