"""How one reply's tokens are chosen."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

THINK, END_THINK = "<think>", "</think>"
SETTINGS_WITH_DEFAULTS = (
    *("temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
"""`generation_config.json` supplies these where a request leaves them out."""
_LOWEST_TEMPERATURE = 1e-6


class Grammar(NamedTuple):
    """Structural tags, as `GrammarChecker` returns them."""

    tag: str
    with_length_limits: str | None = None


@dataclass(frozen=True)
class Sampling:
    """The bias applies first, then the penalties, the constraints, the temperature, and the three filters."""

    temperature: float = 1.0
    top_k: int = 0
    """Zero or less keeps every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    """This penalty counts the prompt's tokens too. The other two count only the reply's."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    prompt_ignore_length: int = 0
    """The number of tokens at the prompt's start that `repetition_penalty` does not count."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = field(default_factory=lambda: secrets.randbits(64))
    stop_tokens: tuple[int, ...] = ()
    min_tokens: int = 0
    """No stop token is chosen before the reply has this many tokens."""
    logprobs: int | None = None
    """How many of the likeliest tokens to report beside the chosen one. None reports nothing."""
    grammar: Grammar | None = None
    thinking_budget: int | None = None
    """The reasoning is closed once it has this many tokens."""
    starts_in_reasoning: bool = False

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _LOWEST_TEMPERATURE or self.top_k == 1 or self.top_p == 0

    @property
    def adjusts_logits(self) -> bool:
        penalties = (self.repetition_penalty, self.presence_penalty, self.frequency_penalty)
        return bool(self.logit_bias) or penalties != (1, 0, 0)

    @property
    def is_constrained(self) -> bool:
        holds_back_stops = self.min_tokens and self.stop_tokens
        return bool(self.grammar or self.thinking_budget is not None or holds_back_stops)

    @property
    def is_plain_argmax(self) -> bool:
        needs_more = self.adjusts_logits or self.is_constrained or self.logprobs is not None
        return self.is_greedy and not needs_more


GREEDY = Sampling(temperature=0, seed=0)
