"""Enforces `maxLength` beside a grammar that lacks it.

Inside a counted string, xgrammar 0.1.25 tries every token at every step, which for Qwen's vocabulary takes
a third of a second. So the mask comes from a grammar without the counts. A second matcher has them, and
is asked only about the few tokens that may cross a limit.
"""

import atexit
import functools
from typing import Any, NamedTuple

import numpy as np

from .vocabulary import Vocabulary

_FILLER, _MOST_TRIALS = b"z", 4096


@functools.cache
def byte_compiler() -> Any:
    """Its matchers take bytes, and compute no mask, so they need no vocabulary."""
    import xgrammar

    return xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([_FILLER, b""], stop_token_ids=[1]))


class _Tokens(NamedTuple):
    lengths: np.ndarray
    may_end_a_string: np.ndarray


@functools.lru_cache(maxsize=1)
def _tokens_of(vocabulary: Vocabulary) -> _Tokens:
    texts = [vocabulary.bytes_of(token) for token in range(vocabulary.size)]
    decoded = [text.decode(errors="replace") for text in texts]
    # A token with part of a character has no length to go by, and is always tried.
    lengths = np.array([len(text) for text in decoded])
    is_partial = np.array(["\ufffd" in text for text in decoded])
    may_end = np.array([bool({*text} & {*'"\\\n<'}) or text in "</parameter>" for text in decoded])
    return _Tokens(np.where(is_partial, lengths.max(), lengths), may_end | is_partial)


def _takes(matcher: Any, text: bytes) -> bool:
    if taken := matcher.accept_string(text):
        matcher.rollback(1)
    return taken


class LengthLimits:
    def __init__(self, tag: str, vocabulary: Vocabulary) -> None:
        import xgrammar

        self._vocabulary, self._tokens = vocabulary, _tokens_of(vocabulary)
        self._matcher = xgrammar.GrammarMatcher(byte_compiler().compile_structural_tag(tag))
        self._longest = int(self._tokens.lengths.max())

    def accept(self, token: int) -> bool:
        is_stop = token in self._vocabulary.stop_tokens
        return is_stop or self._matcher.accept_string(self._vocabulary.bytes_of(token))

    def rollback(self, tokens: list[int]) -> None:
        self._matcher.rollback(sum(token not in self._vocabulary.stop_tokens for token in tokens))

    def narrow(self, mask: np.ndarray, unlimited: Any) -> None:
        """`mask` is that of `unlimited`, the matcher without the counts."""
        room = 0
        while room < self._longest and self._matcher.accept_string(_FILLER):
            room += 1
        self._matcher.rollback(room)
        allowed = np.unpackbits(mask.view(np.uint8), bitorder="little").astype(bool)
        size, (lengths, may_end) = self._vocabulary.size, self._tokens
        doubtful = allowed[:size] & (lengths > room)
        doubtful[list(self._vocabulary.stop_tokens)] = False
        if doubtful.sum() > _MOST_TRIALS:
            if _takes(unlimited, _FILLER * (room + 1)):  # So it is a limit that leaves this little room.
                allowed[:size] &= may_end | ~doubtful
            doubtful &= may_end
        for token in doubtful.nonzero()[0].tolist():
            allowed[token] = _takes(self._matcher, self._vocabulary.bytes_of(token))
        mask[:] = np.packbits(allowed, bitorder="little").view(np.int32)


for _cache in (byte_compiler, _tokens_of):  # xgrammar reports its objects that outlive it as leaks.
    atexit.register(_cache.cache_clear)
