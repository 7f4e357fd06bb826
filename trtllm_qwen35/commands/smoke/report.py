"""What `smoke` returns."""

from dataclasses import dataclass

from ...findings import Finding, Severity

LOGPROBS, GREEDY_TOKENS = "log-probabilities", "greedy tokens"
TOO_FEW_TOKENS = "too-few-tokens"


@dataclass(frozen=True)
class Divergence:
    """A token that the reference would not have chosen."""

    prompt: str
    """The end of the prompt."""
    position: int
    """The token's position in the reply, counted from 0."""
    token: str
    expected: str
    gap: float

    def __str__(self) -> str:
        return (
            f"token {self.position} of the reply to {self.prompt!r} is {self.token!r}, "
            f"where the reference has {self.expected!r} (gap {self.gap:.2f})"
        )


@dataclass(frozen=True)
class Agreement:
    """How a server's replies fare under the reference, for one kind of request.

    A token's gap is how far its logit is below the best, in standard deviations of the logits there.
    """

    probe: str
    tokens: int
    unscored: int
    """Tokens after a point where the text no longer shows which tokens the server chose."""
    top1: float
    mean_gap: float
    max_gap: float
    first_divergence: Divergence | None
    method: str = GREEDY_TOKENS
    """The method is `log-probabilities` if those were compared as well as the tokens."""
    arithmetic: str = ""
    """The arithmetic whose rounding was allowed for."""
    logprob_error: float | None = None
    """The mean absolute difference from the reference's, in nats."""
    smallest_fault: float | None = None
    """The least such error that this probe would have failed. None if it could have seen none."""
    cached_tokens: int = 0
    """How many of the prompts' tokens the server says that it reused."""

    def __str__(self) -> str:
        line = f"{self.probe}: by {self.method}, allowing for {self.arithmetic}; "
        if self.logprob_error is not None:
            line += f"they are off by {self.logprob_error:.4f} nats, and "
        line += (
            f"an error of {self.smallest_fault:.2g} would show"
            if self.smallest_fault
            else "only a gross fault would show"
        )
        line += (
            f"\n  {self.top1:.1%} of {self.tokens} tokens are the reference's; "
            f"mean gap {self.mean_gap:.3f}, largest {self.max_gap:.2f}"
        )
        line += f"; {self.unscored} more could not be scored" if self.unscored else ""
        line += f"; {self.cached_tokens} prompt tokens were reused" if self.cached_tokens else ""
        return line + (f"\n  first divergence: {self.first_divergence}" if self.first_divergence else "")


@dataclass(frozen=True)
class Speed:
    """How fast a server wrote one reply. The figures are None if it could not be timed."""

    basis: str
    """This says what the figures were measured on, or why there are none."""
    tokens_per_second: float | None = None
    """The rate covers only the tokens and the time after the first token's arrival."""
    seconds_to_first_token: float | None = None
    """This time includes the network, queueing and prefill."""
    output_tokens: int | None = None

    def __str__(self) -> str:
        if self.tokens_per_second is None or self.seconds_to_first_token is None:
            return f"speed: not measured, because {self.basis}"
        return (
            f"speed: {self.tokens_per_second:.1f} output tokens a second after the first, "
            f"which took {1000 * self.seconds_to_first_token:.0f} ms\n  measured on {self.basis}"
        )


Interval = tuple[float, float]
"""A 95% confidence interval."""


@dataclass(frozen=True)
class Perplexity:
    export: float
    base: float
    export_interval: Interval
    base_interval: Interval
    ratio_interval: Interval
    """The ratio of the two perplexities has a far narrower interval, since both read the same text."""

    def __str__(self) -> str:
        change, (low, high) = self.export / self.base - 1, self.ratio_interval
        return (
            f"perplexity {self.export:.2f}, and the base's {self.base:.2f}: "
            f"{change:+.2%} ({low - 1:+.2%} to {high - 1:+.2%})"
        )


@dataclass(frozen=True)
class Comparison:
    """An export against its base."""

    tokens: int
    kl: float
    """The mean of KL(base, export), in nats."""
    top1: float
    worst_module: str
    worst_error: float
    """The relative error of that module's output, given the base's input."""
    parts_at: str | None
    """The first module whose error is more than quantization explains."""
    perplexity: Perplexity
    kl_interval: Interval
    kl_tail: float
    """The 99th percentile of the KL divergence."""
    kl_tail_interval: Interval
    top1_interval: Interval
    honest_kl: float
    """The mean that plain rounding of the base to the export's formats gives."""

    def __str__(self) -> str:
        def with_interval(value: float, interval: Interval, style: str) -> str:
            return f"{value:{style}} ({interval[0]:{style}} to {interval[1]:{style}})"

        lines = (
            f"over {self.tokens} tokens, with 95% intervals:",
            self.perplexity,
            f"KL divergence {with_interval(self.kl, self.kl_interval, '.4f')}; "
            f"plain rounding gives {self.honest_kl:.4f}",
            f"its 99th percentile {with_interval(self.kl_tail, self.kl_tail_interval, '.4f')}",
            f"top-1 agreement {with_interval(self.top1, self.top1_interval, '.1%')}",
            f"largest error {self.worst_error:.3f}, in {self.worst_module}",
        )
        return "\n  ".join(map(str, lines))


@dataclass(frozen=True)
class SmokeReport:
    reply: str
    findings: tuple[Finding, ...]
    agreements: tuple[Agreement, ...] = ()
    """Only a test with `url` has these."""
    comparison: Comparison | None = None
    """Only a test with `against` has this."""
    speed: Speed | None = None
    """A test with `url` has this, unless an earlier request failed."""

    @property
    def ok(self) -> bool:
        return all(finding.severity is not Severity.ERROR for finding in self.findings)

    @property
    def inconclusive(self) -> bool:
        """Whether the test failed only for want of evidence."""
        errors = {finding.code for finding in self.findings if finding.severity is Severity.ERROR}
        return errors == {TOO_FEW_TOKENS}

    @property
    def verdict(self) -> str:
        return "passed" if self.ok else "INCONCLUSIVE" if self.inconclusive else "FAILED"

    def __str__(self) -> str:
        parts = (self.reply, *self.agreements, self.speed, self.comparison, *self.findings)
        return "\n".join(str(part) for part in parts if part)
