"""The tokens that a reply may have next, by its grammar, its `min_tokens` and its thinking budget.

A mask has a bit for each token, in words of 32 bits, as xgrammar writes them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .length_limits import LengthLimits
from .settings import END_THINK, THINK, Sampling
from .vocabulary import VocabularySource, cached_vocabulary

ALL_ALLOWED = -1
_OPENING, _CLOSING = THINK.encode(), END_THINK.encode()


def mask_words(vocab_size: int) -> int:
    return (vocab_size + 31) // 32


def _allows(mask: np.ndarray, token: int) -> bool:
    return bool(mask[token // 32] >> (token % 32) & 1)


def _mask_of(tokens: Sequence[int], vocab_size: int) -> np.ndarray:
    bits = np.zeros(32 * mask_words(vocab_size), dtype=bool)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


class _Progress(NamedTuple):
    length: int = 0
    in_reasoning: bool | None = None
    """None while the reply may still open its reasoning."""
    tail: bytes = b""
    """The latest bytes, which may begin a tag."""
    reasoning_length: int = 0
    closing_length: int = 0
    """How many of the tokens that close the reasoning have been forced."""


class Constraint:
    def __init__(self, sampling: Sampling, source: VocabularySource) -> None:
        self._sampling, self._source = sampling, source
        self._stop_mask = _mask_of(sampling.stop_tokens, source.size)
        self._matcher: Any = self._make_matcher(sampling.grammar.tag) if sampling.grammar else None
        limited = sampling.grammar and sampling.grammar.with_length_limits
        self._limits = LengthLimits(limited, cached_vocabulary(source)) if limited else None
        if sampling.thinking_budget is None:
            self._progress = _Progress(in_reasoning=False)
        else:
            self._progress = _Progress(in_reasoning=sampling.starts_in_reasoning or None)
            self._closing = cached_vocabulary(source).encode(f"\n{END_THINK}")

    def _make_matcher(self, grammar: str) -> Any:
        compiled = cached_vocabulary(self._source).grammar_compiler.compile_structural_tag(grammar)
        import xgrammar

        return xgrammar.GrammarMatcher(compiled)

    @property
    def _follows_grammar(self) -> bool:
        """With `ignore_eos`, a reply goes on freely after its grammar's end."""
        return self._matcher is not None and not self._matcher.is_terminated()

    @property
    def is_active(self) -> bool:
        """Once this is false, it stays so."""
        too_short = self._progress.length < self._sampling.min_tokens
        return self._follows_grammar or too_short or self._progress.in_reasoning is not False

    def _forced_token(self) -> int | None:
        progress, budget = self._progress, self._sampling.thinking_budget
        if not progress.in_reasoning or budget is None or progress.reasoning_length < budget:
            return None
        return self._closing[progress.closing_length % len(self._closing)]

    def _progress_after(self, token: int) -> _Progress:
        progress = self._progress._replace(length=self._progress.length + 1)
        if progress.in_reasoning is False:
            return progress
        text = progress.tail + cached_vocabulary(self._source).bytes_of(token)
        if progress.in_reasoning is None:
            text = text.lstrip()
            if text.startswith(_OPENING):
                return progress._replace(in_reasoning=True, tail=b"")
            return progress._replace(in_reasoning=None if _OPENING.startswith(text) else False, tail=text)
        return progress._replace(
            in_reasoning=_CLOSING not in text,
            tail=text[-len(_CLOSING) :],
            reasoning_length=progress.reasoning_length + 1,
            closing_length=progress.closing_length + (token == self._forced_token()),
        )

    def accept(self, token: int) -> bool:
        """Returns false, and changes nothing, if the grammar forbids the token."""
        if self._follows_grammar:
            if not self._matcher.accept_token(token):
                return False
            if self._limits and not self._limits.accept(token):
                self._matcher.rollback(1)
                return False
        self._progress = self._progress_after(token)
        return True

    def _fill(self, mask: np.ndarray) -> None:
        """The grammar has the last word where it allows nothing that the other two want."""
        if self._follows_grammar:
            self._matcher.fill_next_token_bitmask(torch.from_numpy(mask)[None])
            if self._limits:
                self._limits.narrow(mask, self._matcher)
        if (forced := self._forced_token()) is not None and _allows(mask, forced):
            mask[:] = _mask_of([forced], self._source.size)
        elif self._progress.length < self._sampling.min_tokens and (mask & ~self._stop_mask).any():
            mask &= ~self._stop_mask

    def fill_masks(self, masks: np.ndarray, drafts: Sequence[int]) -> None:
        """Narrows row 0 for the next token, and each later row for the token after one more draft."""
        before, matched = self._progress, 0
        self._fill(masks[0])
        for row, draft in enumerate(drafts):
            follows_grammar = self._follows_grammar
            if not (_allows(masks[row], draft) and self.accept(draft)):
                break
            matched += follows_grammar
            self._fill(masks[row + 1])
        self._progress = before
        if matched:
            self._matcher.rollback(matched)
            if self._limits:
                self._limits.rollback(list(drafts[:matched]))
