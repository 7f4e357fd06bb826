"""Whether a server's replies are as close to the reference as honest rounding leaves them."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import torch

from ...api.generator import Rounding
from ...checkpoint import Checkpoint
from ...findings import logger
from ...planning.target import Switches
from .arithmetic import (
    Arithmetic,
    RoundedReference,
    declared_arithmetic,
    fewest_bits,
    stated_arithmetic,
    undeclared_arithmetics,
)
from .bias import SIGNIFICANCE, find_bias
from .limits import GAP_LIMITS, GapLimits, logprob_margin
from .prompts import Prompter
from .reference import Reference
from .report import GREEDY_TOKENS, LOGPROBS, Agreement
from .samples import Sample
from .scoring import Scored, all_gaps, divergence, gaps_of_rounding, logprob_errors, score

FEWEST_TOKENS = 16
LARGE_FAULT = 0.1
"""An error, in nats, with which a model may answer nonsense."""
# Rounding errors follow from the values that are rounded, so a server's resemble ours. A fault's don't.
_LEAST_RESEMBLANCE = 0.3


@dataclass(frozen=True)
class Probe:
    agreement: Agreement
    replies: Sequence[Scored]
    limits: GapLimits
    was_widened: bool
    objection: str
    """The evidence against the server, if there is any."""
    is_in_doubt: bool
    """Whether a large fault could still hide in the allowance for quantized activations."""


def _resemblance(errors: torch.Tensor, own: torch.Tensor) -> float:
    """Returns the correlation of two errors' signs, which a few large values can't dominate."""
    return float((errors.sign() * own.sign()).mean())


def _smallest_fault_in_tokens(replies: Sequence[Scored], limits: GapLimits) -> float | None:
    """The mean error of log-probabilities at which the second-best token would win too often."""
    places = [place for scored in replies for place in zip(scored.logprobs, scored.top_k, strict=True)]
    leads = torch.tensor([abs(chosen - second) for (chosen, second, *_), _ in places])
    gaps = torch.tensor([list(top_k.values())[1] for _, top_k in places])
    deviations = torch.logspace(-2, 1, 61)
    expected = (gaps * torch.special.ndtr(-leads / (math.sqrt(2) * deviations[:, None]))).mean(1)
    seen = deviations[expected > limits.for_mean_of(len(places))]
    return float(seen[0]) * math.sqrt(2 / math.pi) if len(seen) else None


class Scorer:
    """Scores all the samples at once under each arithmetic, but only when a verdict needs that arithmetic."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        prompter: Prompter,
        samples: Sequence[Sample],
        *,
        tolerance: float,
        stated: Rounding | None,
    ) -> None:
        self.checkpoint, self.prompter = checkpoint, prompter
        declared = declared_arithmetic(checkpoint, Switches.from_environment().w4a4)
        self.declared = self.allowed = stated_arithmetic(stated) if stated else declared
        self.is_stated = stated is not None
        self._samples, self._tolerance = samples, tolerance
        self._scores: dict[Arithmetic | None, dict[Sample, Scored]] = {}

    def _scored(self, samples: Sequence[Sample], arithmetic: Arithmetic | None = None) -> list[Scored]:
        if arithmetic not in self._scores:
            what = "no rounding" if arithmetic is None else arithmetic
            logger.info("scoring %d replies on the CPU, with %s", len(self._samples), what)
            checkpoint = self.checkpoint
            model = Reference(checkpoint) if arithmetic is None else RoundedReference(checkpoint, arithmetic)
            self._scores[arithmetic] = {one.sample: one for one in score(model, self._samples, self.prompter)}
        return [self._scores[arithmetic][sample] for sample in samples]

    def _fit(self, samples: Sequence[Sample], errors: torch.Tensor) -> tuple[Arithmetic, float]:
        """Returns the finest arithmetic that explains the errors, or the coarsest allowed, and its limit."""

        def rounding_errors(arithmetic: Arithmetic) -> torch.Tensor:
            return errors - logprob_errors(self._scored(samples, arithmetic))

        def limit(arithmetic: Arithmetic) -> float:
            honest_error = float(rounding_errors(arithmetic).abs().mean())
            return self._tolerance * logprob_margin(arithmetic) * honest_error

        for arithmetic in (Arithmetic.SIXTEEN_BIT, self.allowed):
            if errors.abs().mean() <= limit(arithmetic):
                return arithmetic, limit(arithmetic)
        for arithmetic in () if self.is_stated else undeclared_arithmetics(self.checkpoint, self.allowed):
            resembles = _resemblance(errors, rounding_errors(arithmetic)) >= _LEAST_RESEMBLANCE
            if resembles and errors.abs().mean() <= limit(arithmetic):
                self.allowed = arithmetic
                break
        return self.allowed, limit(self.allowed)

    def _gap_limits(self, samples: Sequence[Sample], arithmetic: Arithmetic) -> tuple[GapLimits, bool]:
        usual = GAP_LIMITS[fewest_bits(arithmetic, self.checkpoint)]
        limits = GapLimits(*(self._tolerance * limit for limit in astuple(usual)))
        replies = self._scored(samples)
        if limits.allow(gaps := all_gaps(replies)) or not limits.widened([math.inf]).allow(gaps):
            return limits, False
        # Tokens alone can't show whether the KV cache is quantized.
        rounded = self._scored(samples, arithmetic | Arithmetic.KV_CACHE)
        return limits.widened(gaps_of_rounding(rounded, replies)), True

    def _objection_to_tokens(self, replies: Sequence[Scored], limits: GapLimits) -> str:
        if limits.allow(gaps := all_gaps(replies)):
            return ""
        worst = next(scored for scored in replies if max(gaps) in scored.gaps)
        return (
            f"the mean gap is {sum(gaps) / len(gaps):.3f} and the largest {max(gaps):.2f}, "
            f"where the limits are {limits.for_mean_of(len(gaps)):.3f} and {limits.max_gap:.2f}; "
            f"{divergence(worst, worst.gaps.index(max(gaps)), self.prompter)}"
        )

    def probe(self, name: str, samples: Sequence[Sample], further: Sequence[Sample] | None = None) -> Probe:
        """With `further` samples, all of them are also searched for a fault within the rounding."""
        seeks_bias = further is not None
        replies = self._scored(samples)
        gaps, errors = all_gaps(replies), logprob_errors(replies)
        error, arithmetic, smallest_fault, objections = None, self.allowed, None, []
        if len(errors) and len(gaps) >= FEWEST_TOKENS:
            error, (arithmetic, smallest_fault) = float(errors.abs().mean()), self._fit(samples, errors)
            if not error <= smallest_fault:
                objections.append(
                    f"its log-probabilities are off by {error:.3f}, "
                    f"and {arithmetic} would explain {smallest_fault:.3f}"
                )
            elif seeks_bias and arithmetic.rounds_activations:
                logger.info("looking for a fault among the errors of %s", arithmetic)
                every = [*samples, *(further or ())]
                exact, rounded = self._scored(every), self._scored(every, arithmetic)
                bias = find_bias(self.checkpoint, self.prompter, exact, rounded)
                smallest_fault = min(smallest_fault, self._tolerance * bias.smallest_fault)
                if bias.significance >= self._tolerance * SIGNIFICANCE:
                    objections.append(bias.objection)
        elif GAP_LIMITS[16].allow(gaps):  # These tokens need no allowance.
            arithmetic = Arithmetic.SIXTEEN_BIT
        limits, was_widened = self._gap_limits(samples, arithmetic)
        objections.append(self._objection_to_tokens(replies, limits))
        diverging = (
            divergence(one, place, self.prompter)
            for one in replies
            for place, gap in enumerate(one.gaps)
            if gap
        )
        agreement = Agreement(
            probe=name,
            tokens=len(gaps),
            unscored=sum(scored.unscored for scored in replies),
            top1=gaps.count(0) / max(len(gaps), 1),
            mean_gap=sum(gaps) / max(len(gaps), 1),
            max_gap=max(gaps, default=0.0),
            first_divergence=next(diverging, None),
            method=GREEDY_TOKENS if error is None else LOGPROBS,
            arithmetic=str(arithmetic),
            logprob_error=error,
            smallest_fault=_smallest_fault_in_tokens(replies, limits) if error is None else smallest_fault,
            cached_tokens=sum(sample.answer.cached_tokens for sample in samples),
        )
        is_sensitive = 0 < (agreement.smallest_fault or 0) <= self._tolerance * LARGE_FAULT
        is_coarse = arithmetic.rounds_activations and not is_sensitive
        objection = "; ".join(filter(None, objections))
        is_in_doubt = is_coarse and seeks_bias and not objection
        return Probe(agreement, replies, limits, was_widened, objection, is_in_doubt)
