"""Tells a fault from the noise of quantized activations, where the two are of one size.

Noise has no direction. A block whose output is too large or too small, as after a wrong scale or a lost
all-reduce, moves every log-probability in a way that the reference can predict. One backward pass says
which blocks could explain the server's errors, and a forward pass with each suspect's fault tests it.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ...checkpoint import Checkpoint
from ...formats import Linear
from ...weights.codecs import decode, encoded, row_chunks
from .packing import Packing
from .prompts import Prompter
from .reference import Block, Reference
from .samples import TOP_LOGPROBS
from .scoring import Scored, pack_replies, score

_SUSPECTS = 3
_GAINS = (0.5, 2.0)
SIGNIFICANCE = 5.0
"""The threshold, in standard errors. docs/performance.md has the faults that this catches."""
_LEAST_SHARE = 0.15
"""The share of a trial's fault that must show. Kernels that round elsewhere than we do differ by less."""
_LEAST_OVERLAP = 0.6
"""The correlation that a block's faults have with a change of its gain, at the least."""


class _Product(torch.autograd.Function):
    """The backward pass decodes the weight again, so that no weight stays in memory."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, model: "_Differentiable", linear: Linear) -> torch.Tensor:
        ctx.model, ctx.linear = model, linear
        return Reference._apply(model, linear, x)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.model.apply_transposed(ctx.linear, gradient), None, None


class _Differentiable(Reference):
    def _apply(self, linear: Linear, x: torch.Tensor) -> torch.Tensor:
        return _Product.apply(x, self, linear)

    def apply_transposed(self, linear: Linear, gradient: torch.Tensor) -> torch.Tensor:
        result, tensors = torch.zeros(len(gradient), linear.columns), encoded(linear, self._reader)
        for rows in row_chunks(linear):
            result.addmm_(gradient[:, rows], decode(linear, tensors, torch.float32, rows))
        return result


class _WithGain(Reference):
    def __init__(self, checkpoint: Checkpoint, block: Block, gain: float) -> None:
        super().__init__(checkpoint)
        self._block, self._gain = block, gain

    def output(self, block: Block, hidden: torch.Tensor, packing: Packing) -> torch.Tensor:
        return super().output(block, hidden, packing) * (self._gain if block == self._block else 1)


def _table(rows: Iterable[Sequence[float]]) -> torch.Tensor:
    return torch.tensor([[*row, *[math.nan] * (TOP_LOGPROBS - len(row))] for row in rows])


def _places(replies: Sequence[Scored]) -> list[int]:
    return [min(len(scored.sample.logprobs), len(scored.logprobs)) for scored in replies]


def _ranked(replies: Sequence[Scored]) -> torch.Tensor:
    """Returns the reference's log-probabilities by rank, so that rank is compared with rank.

    Following the server's own choice of token would favour the errors that lift a token.
    """
    return _table(
        (scored.best_logprobs[place], *scored.logprobs[place][1:])
        for scored, count in zip(replies, _places(replies), strict=True)
        for place in range(count)
    )


def _limited(errors: torch.Tensor) -> torch.Tensor:
    """Clamps the errors, so that a few large values can't dominate."""
    bound = 2 * errors.abs().nanmean()
    return errors.nan_to_num().clamp(-bound, bound)


@torch.inference_mode(False)
@torch.enable_grad()
def _evidence(checkpoint: Checkpoint, replies: Sequence[Scored], errors: torch.Tensor) -> dict[Block, float]:
    """Returns how well a larger output of each block would explain the errors, in rough standard errors."""
    model, (packing, wanted) = _Differentiable(checkpoint), pack_replies([one.sample for one in replies])
    rows = torch.cat([own[:count] for own, count in zip(wanted, _places(replies), strict=True)])
    hidden, inputs, evidence = model.embed(packing), {}, {}
    for block in model.blocks():
        inputs[block] = hidden.bfloat16()
        hidden += model.output(block, hidden, packing)
    gradient = torch.zeros_like(hidden)
    for some, weights in zip(rows.split(256), errors.clone().split(256), strict=True):
        final = hidden[some].requires_grad_()
        logprobs = torch.cat([run.log_softmax(1).topk(TOP_LOGPROBS).values for run in model.logits(final)])
        gradient.index_add_(0, some, *torch.autograd.grad(logprobs, final, weights))
    for block in reversed(inputs):
        hidden = inputs[block].float().requires_grad_()
        output = model.output(block, hidden, packing)
        by_row = (output.detach() * gradient).sum(1)
        evidence[block] = float(by_row.sum() / by_row.norm().clamp(min=1e-20))
        gradient += torch.autograd.grad(output, hidden, gradient)[0]
    return evidence


class Bias(NamedTuple):
    smallest_fault: float
    """The mean error, in nats, of the least fault in one block that would have been found."""
    objection: str
    significance: float


def find_bias(
    checkpoint: Checkpoint, prompter: Prompter, exact: Sequence[Scored], rounded: Sequence[Scored]
) -> Bias:
    """`exact` and `rounded` are the same replies, under the reference without rounding and with it."""
    places, samples = _places(exact), [scored.sample for scored in exact]
    given = _table(
        row for sample, count in zip(samples, places, strict=True) for row in sample.logprobs[:count]
    )
    differences = given - _ranked(rounded)
    errors, found = _limited(differences), []
    evidence = _evidence(checkpoint, exact, errors)
    for block in sorted(evidence, key=lambda block: -abs(evidence[block]))[:_SUSPECTS]:
        gain = _GAINS[evidence[block] > 0]
        effect = _ranked(score(_WithGain(checkpoint, block, gain), samples, prompter)) - _ranked(exact)
        effect = effect.masked_fill(given.isnan(), math.nan)
        limited = _limited(effect)
        by_place = (errors * limited).sum(1)
        share = float((differences * limited).nansum() / (effect * limited).nansum().clamp(min=1e-20))
        found.append((float(by_place.sum() / by_place.norm().clamp(min=1e-20)), share, block, gain))
    significance, share, block, gain = max(found, key=lambda fit: fit[0] * (fit[1] >= _LEAST_SHARE))
    smallest = SIGNIFICANCE / _LEAST_OVERLAP * float(differences.abs().nanmean()) / math.sqrt(len(errors))
    objection = ""
    if significance >= SIGNIFICANCE and share >= _LEAST_SHARE:
        objection = (
            f"its errors are not those of rounding: they follow the output of {block}, or of a block "
            "near it, "
            f"being too {'large' if gain > 1 else 'small'} ({significance:.1f} standard errors)"
        )
    return Bias(smallest, objection, significance)
