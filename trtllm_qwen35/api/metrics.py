"""What an operator sees: a log line every ten busy seconds, and the same figures for Prometheus."""

import asyncio
import bisect
import dataclasses
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..findings import logger

LOG_SECONDS = 10.0
_FIRST_TOKEN_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_PREFIX = "trtllm_qwen35"


@dataclass
class _Totals:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    steps: int = 0
    first_tokens: int = 0
    first_token_seconds: float = 0.0

    def since(self, earlier: "_Totals") -> "_Totals":
        return _Totals(*(getattr(self, f.name) - getattr(earlier, f.name) for f in dataclasses.fields(self)))

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / max(self.prompt_tokens, 1)

    @property
    def tokens_per_step(self) -> float:
        """A reply's first token comes from its prompt's step, which has no drafts, so it is left out."""
        decodes = self.steps - self.first_tokens
        return (self.output_tokens - self.first_tokens) / decodes if decodes > 0 else 0.0


class Metrics:
    """A reply is waiting until its first token, and running from then on. Only the event loop calls this."""

    def __init__(self) -> None:
        self.waiting = self.running = 0
        self._totals, self._logged = _Totals(), _Totals()
        self._first_token_counts = [0] * (len(_FIRST_TOKEN_BUCKETS) + 1)
        self._period_start: float | None = None
        self._recent, self._recent_seconds = _Totals(), LOG_SECONDS

    def arrived(self) -> None:
        self.waiting += 1
        if self._period_start is None:
            self._begin_period()

    def started(self, prompt_tokens: int, cached_tokens: int, seconds: float) -> None:
        self.waiting, self.running = self.waiting - 1, self.running + 1
        self._totals.prompt_tokens += prompt_tokens
        self._totals.cached_tokens += cached_tokens
        self._totals.first_tokens += 1
        self._totals.first_token_seconds += seconds
        self._first_token_counts[bisect.bisect_left(_FIRST_TOKEN_BUCKETS, seconds)] += 1

    def produced(self, tokens: int, steps: int) -> None:
        self._totals.output_tokens += tokens
        self._totals.steps += steps

    def ended(self, had_started: bool) -> None:
        if had_started:
            self.running -= 1
        else:
            self.waiting -= 1

    def _begin_period(self) -> None:
        self._period_start = time.monotonic()
        asyncio.get_running_loop().call_later(LOG_SECONDS, self._end_period, self._period_start)

    def _end_period(self, start: float) -> None:
        recent, seconds = self._totals.since(self._logged), time.monotonic() - start
        self._recent, self._recent_seconds, self._logged = recent, seconds, dataclasses.replace(self._totals)
        if not (self.running or self.waiting or recent.output_tokens):
            self._period_start = None
            return
        figures = [
            f"{self.running} running, {self.waiting} waiting",
            f"{recent.prompt_tokens / seconds:.0f} prompt tokens/s",
            f"{recent.output_tokens / seconds:.1f} output tokens/s",
        ]
        if recent.first_tokens:
            figures.append(f"{recent.first_token_seconds / recent.first_tokens:.2f} s to the first token")
            figures.append(f"{recent.hit_rate:.0%} of prompt tokens reused")
        if recent.tokens_per_step:
            figures.append(f"{recent.tokens_per_step:.2f} tokens a step")
        logger.info("%s", "; ".join(figures))
        self._begin_period()

    def collect(self) -> Iterator[Any]:
        """Prometheus's client is imported late, because the host must set that library's mode first."""
        from prometheus_client import core

        totals, recent, seconds = self._totals, self._recent, self._recent_seconds
        gauges = {
            "requests_running": ("Replies that have their first token.", self.running),
            "requests_waiting": ("Replies that are queued, or whose prompt is being read.", self.waiting),
            "prompt_tokens_per_second": ("Over the last ten seconds.", recent.prompt_tokens / seconds),
            "output_tokens_per_second": ("Over the last ten seconds.", recent.output_tokens / seconds),
            "prefix_hit_rate": (
                "The share of prompt tokens reused, over the last ten seconds.",
                recent.hit_rate,
            ),
            "tokens_per_step": (
                "What a decode step gave a reply, over the last ten seconds.",
                recent.tokens_per_step,
            ),
        }
        counters = {
            "prompt_tokens": ("Tokens of the prompts that were read.", totals.prompt_tokens),
            "cached_tokens": ("Those of the prompts' tokens that were reused.", totals.cached_tokens),
            "output_tokens": ("Tokens of replies.", totals.output_tokens),
            "reply_steps": ("Steps that gave a reply tokens, counted for each reply.", totals.steps),
        }
        for family, values in ((core.GaugeMetricFamily, gauges), (core.CounterMetricFamily, counters)):
            yield from (family(f"{_PREFIX}_{name}", text, value) for name, (text, value) in values.items())
        bounds = [*map(str, _FIRST_TOKEN_BUCKETS), "+Inf"]
        yield core.HistogramMetricFamily(
            f"{_PREFIX}_time_to_first_token_seconds",
            "From a request's submission to its first token.",
            list(zip(bounds, itertools.accumulate(self._first_token_counts), strict=True)),
            totals.first_token_seconds,
        )

    def exposition(self) -> bytes:
        from prometheus_client import generate_latest

        return generate_latest(self)
