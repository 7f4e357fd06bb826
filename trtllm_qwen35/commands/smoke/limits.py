"""How far honest rounding may take a server. docs/performance.md has the measurements behind each figure."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .arithmetic import Arithmetic

_GAP_MARGIN = 3.0


def logprob_margin(arithmetic: Arithmetic) -> float:
    """Returns the allowed multiple of the rounded reference's own error.

    Kernels differ most in where they round to 16 bits.
    """
    return 2.0 if arithmetic else 3.0


@dataclass(frozen=True)
class GapLimits:
    mean_gap: float
    max_gap: float
    widest_mean_gap: float = 0.3
    widest_max_gap: float = 6.0

    def widened(self, gaps: Sequence[float]) -> "GapLimits":
        """Returns wider limits, up to a cap, for a model on which rounding alone gives these gaps."""
        mean, largest = sum(gaps) / max(len(gaps), 1), max(gaps, default=0.0)
        return replace(
            self,
            mean_gap=min(max(self.mean_gap, _GAP_MARGIN * mean), self.widest_mean_gap),
            max_gap=min(max(self.max_gap, _GAP_MARGIN * largest), self.widest_max_gap),
        )

    def for_mean_of(self, tokens: int) -> float:
        """Returns the limit on the mean gap. It is wider for few tokens, where one near tie would decide."""
        return max(self.mean_gap, self.max_gap / max(tokens, 1))

    def allow(self, gaps: Sequence[float]) -> bool:
        return sum(gaps) <= len(gaps) * self.for_mean_of(len(gaps)) and max(gaps, default=0.0) <= self.max_gap


GAP_LIMITS = {16: GapLimits(0.002, 0.5), 8: GapLimits(0.006, 0.5), 4: GapLimits(0.04, 1.5)}
"""The gap limits, by the fewest bits that the activations or the KV cache have."""
