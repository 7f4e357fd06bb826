"""Mistakes that servers have made with this family, and which of them explains a wrong server's replies."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from ...checkpoint import Checkpoint
from ...findings import Finding, Qwen35Error, logger, note
from ...formats import Linear
from . import mixers
from .prompts import Prompter
from .reference import Reference
from .scoring import Scored, all_gaps, logprob_errors, score

_WORST_REPLIES = 3
# A fault explains the replies if it leaves this share of their error, and chooses most of their tokens.
_ERROR_LEFT, _LEAST_AGREEMENT = 0.5, 0.6
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("in_proj_qkv", "in_proj_z"))


class WrongOffset(Reference):
    def __init__(self, checkpoint: Checkpoint, norms: str, offset: float) -> None:
        super().__init__(checkpoint)
        self._norms, self._offset = norms, offset

    def _norm(self, x: torch.Tensor, name: str, offset: float = 1.0) -> torch.Tensor:
        return super()._norm(x, name, self._offset if re.search(self._norms, name) else offset)


class LostReduction(Reference):
    """These projections' outputs are those of the first rank of two."""

    def __init__(self, checkpoint: Checkpoint, projections: str) -> None:
        super().__init__(checkpoint)
        self._projections = projections

    def _apply(self, linear: Linear, x: torch.Tensor) -> torch.Tensor:
        if re.search(self._projections, linear.name):
            x = x * (torch.arange(linear.columns) < linear.columns // 2)
        return super()._apply(linear, x)


class Swapped(Reference):
    """Two projections of one shape change places, as when a server fuses them in the wrong order."""

    def __init__(self, checkpoint: Checkpoint, first: str, second: str) -> None:
        super().__init__(checkpoint)
        self._partners = {first: second, second: first}
        self._by_name = {linear.name: linear for linear in checkpoint.all_linears()}

    def _apply(self, linear: Linear, x: torch.Tensor) -> torch.Tensor:
        stem, _, part = linear.name.rpartition(".")
        return super()._apply(self._by_name.get(f"{stem}.{self._partners.get(part)}", linear), x)


class WrongRope(Reference):
    def __init__(self, checkpoint: Checkpoint, **settings: float) -> None:
        super().__init__(checkpoint)
        self.config = dataclasses.replace(self.config, **settings)  # type: ignore[arg-type]


class NoRope(Reference):
    def _rotate(self, x: torch.Tensor) -> torch.Tensor:
        return x


class NeighboursRotated(Reference):
    def _rotate(self, x: torch.Tensor) -> torch.Tensor:
        width = int(self.config.head_dim * self.config.partial_rotary_factor)
        return super()._rotate(torch.cat((x[..., :width:2], x[..., 1:width:2], x[..., width:]), dim=-1))


class UnscaledAttention(Reference):
    def _norm(self, x: torch.Tensor, name: str, offset: float = 1.0) -> torch.Tensor:
        gain = self.config.head_dim**0.5 if name.endswith("q_norm") else 1.0
        return gain * super()._norm(x, name, offset)


class ReversedConvolution(Reference):
    def _convolve(self, x: torch.Tensor, taps: torch.Tensor) -> torch.Tensor:
        return super()._convolve(x, taps.flip(0))


class UnloadedDecay(Reference):
    def _plain(self, name: str) -> torch.Tensor:
        weight = super()._plain(name)
        return torch.zeros_like(weight) if name.endswith("A_log") else weight


class LostState(Reference):
    def __init__(self, checkpoint: Checkpoint, chunk: int) -> None:
        super().__init__(checkpoint)
        self._chunk = chunk

    def _convolve(self, x: torch.Tensor, taps: torch.Tensor) -> torch.Tensor:
        return torch.cat([mixers.convolve(chunk, taps) for chunk in x.split(self._chunk)])

    def _delta_rule(self, *inputs: torch.Tensor) -> torch.Tensor:
        chunks = zip(*(x.split(self._chunk, dim=1) for x in inputs), strict=True)
        return torch.cat([mixers.delta_rule(*chunk) for chunk in chunks], dim=1)


class WrongScales(Reference):
    """`choose` gives a weight's overall scale, from the scales of the projections that are fused with it."""

    def __init__(self, checkpoint: Checkpoint, choose: Callable[[list[float]], float]) -> None:
        super().__init__(checkpoint)
        self._choose = choose
        self._scales = {
            linear.name: linear.factor(self._reader.scalar(linear.tensor_scale))
            for linear in checkpoint.all_linears()
            if linear.tensor_scale
        }

    def _apply(self, linear: Linear, x: torch.Tensor) -> torch.Tensor:
        if not self._scales.get(linear.name):
            return super()._apply(linear, x)
        stem, _, part = linear.name.rpartition(".")
        names = [f"{stem}.{one}" for one in next((group for group in _FUSED if part in group), (part,))]
        used = self._choose([self._scales[name] for name in names if name in self._scales])
        return super()._apply(linear, x) * (used / self._scales[linear.name])


class Fault(NamedTuple):
    description: str
    fix: str
    model: Callable[[Checkpoint], Reference]


def _norm_faults() -> Iterator[Fault]:
    fix = (
        "this family's norms multiply by 1 + weight, but for the gated one; try one GPU, where none is fused"
    )
    for description, norms, offset in (
        ("the norms lack their offset of 1", r"layernorm|[qk]_norm|model\.norm", 0.0),
        ("the layers' norms lack their offset of 1", "layernorm", 0.0),
        ("the final norm lacks its offset of 1", r"model\.norm", 0.0),
        ("the query and key norms lack their offset of 1", "[qk]_norm", 0.0),
        ("the norms have their offset of 1 twice", r"layernorm|[qk]_norm|model\.norm", 2.0),
        ("the gated norm of linear attention has an offset of 1", r"linear_attn\.norm", 1.0),
    ):
        yield Fault(description, fix, functools.partial(WrongOffset, norms=norms, offset=offset))


def _reduction_faults(layers: int) -> Iterator[Fault]:
    for place, projections in (
        ("the last MLP", rf"layers\.{layers - 1}\..*down_proj"),
        ("every MLP", "down_proj"),
        ("every linear attention", "out_proj"),
        ("every full attention", r"\.o_proj"),
    ):
        model = functools.partial(LostReduction, projections=projections)
        fix = "serve on one GPU, or with pipeline stages"
        yield Fault(f"the all-reduce after {place} is lost", fix, model)


def _rope_faults() -> Iterator[Fault]:
    fix = "the server may not read rope_parameters in config.json; try a later release of it"
    yield Fault("RoPE is left out", fix, NoRope)
    yield Fault("RoPE has the default rope_theta of 10000", fix, functools.partial(WrongRope, rope_theta=1e4))
    yield Fault("RoPE turns the whole head", fix, functools.partial(WrongRope, partial_rotary_factor=1.0))
    yield Fault("RoPE pairs neighbouring channels", fix, NeighboursRotated)


def _mixer_faults() -> Iterator[Fault]:
    fix = "try a later release of the server"
    yield Fault("attention scores are not divided by the square root of head_dim", fix, UnscaledAttention)
    yield Fault("the convolution's taps are reversed", fix, ReversedConvolution)
    yield Fault("A_log is not loaded", f"look in its log for skipped weights, or {fix}", UnloadedDecay)


def _scale_faults() -> Iterator[Fault]:
    fix = "look in its log for skipped scales, and try the copy that `trtllm-qwen35 convert` writes"
    ignored = functools.partial(WrongScales, choose=lambda _: 1.0)
    yield Fault("the weights' overall scales are ignored", fix, ignored)
    largest = functools.partial(WrongScales, choose=max)
    yield Fault("fused projections all take their largest scale", fix, largest)


def _order_faults() -> Iterator[Fault]:
    fix = "the server fuses them in the wrong order; try a later release of it"
    for first, second in (("in_proj_a", "in_proj_b"), ("gate_proj", "up_proj")):
        model = functools.partial(Swapped, first=first, second=second)
        yield Fault(f"{first} and {second} are swapped", fix, model)


def known_faults(checkpoint: Checkpoint) -> list[Fault]:
    faults = [*_norm_faults(), *_reduction_faults(checkpoint.config.num_hidden_layers), *_rope_faults()]
    faults += [*_order_faults(), *_mixer_faults()]
    has_scales = any(linear.tensor_scale for linear in checkpoint.all_linears())
    return [*faults, *_scale_faults()] if has_scales else faults


def faults_of_long_prompts(chunks: Sequence[int]) -> list[Fault]:
    description = "the recurrent state is lost between chunks of {} tokens"
    fix = "enable_chunked_prefill: false"
    lost = (
        Fault(description.format(chunk), fix, functools.partial(LostState, chunk=chunk)) for chunk in chunks
    )
    return [*lost, *_rope_faults()]


def _misfit(replies: Sequence[Scored]) -> float:
    errors = logprob_errors(replies)
    return float((errors.abs() if len(errors) else torch.tensor(all_gaps(replies))).mean())


def likely_cause(
    checkpoint: Checkpoint, prompter: Prompter, replies: Sequence[Scored], faults: Sequence[Fault]
) -> Iterator[Finding]:
    worst = sorted((one for one in replies if one.gaps), key=lambda one: _misfit([one]))[-_WORST_REPLIES:]
    logger.info("scoring the server's worst replies under %d known faults", len(faults))
    fits, misfit = [], _misfit(worst)
    for fault in faults:
        with contextlib.suppress(Qwen35Error):  # The faulty model may overflow.
            rescored = score(fault.model(checkpoint), [one.sample for one in worst], prompter)
            gaps, remaining = all_gaps(rescored), _misfit(rescored)
            if gaps.count(0) >= _LEAST_AGREEMENT * len(gaps) and remaining < _ERROR_LEFT * misfit:
                fits.append((remaining / misfit, fault))
    if fits:
        left, fault = min(fits, key=lambda fit: fit[0])
        message = f"{fault.description}: that explains {1 - left:.0%} of the error"
        yield note("likely-cause", message, fault.fix)
