"""A model's tokens as text and as bytes."""

import atexit
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..findings import refusal
from ..hosts.adapters.tokenizer import load_tokenizer
from .settings import END_THINK, THINK

_PARSED_TAGS = (THINK, END_THINK, "<tool_call>", "</tool_call>")
_GRAMMAR_CACHE_BYTES = 1 << 30
# Byte-level BPE spells a printable byte as itself, and each other one as a character from U+0100 on.
_PRINTABLE = (*range(33, 127), *range(161, 173), *range(174, 256))
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_TO_LATIN_1 = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


@dataclass(frozen=True)
class VocabularySource:
    """What another process needs to load the same `Vocabulary`."""

    folder: str
    size: int
    """The number of the model's logits, which is above that of the tokenizer's tokens."""
    stop_tokens: Sequence[int]
    """Those that the checkpoint's files name. Fine-tunes often name one in the tokenizer alone."""
    trust_remote_code: bool = False


class Vocabulary:
    def __init__(self, source: VocabularySource) -> None:
        self.source, self.size = source, source.size
        loaded = load_tokenizer(Path(source.folder), trust_remote_code=source.trust_remote_code)
        self.chat_template: str | None = loaded.chat_template and loaded.get_chat_template()
        self.special_tokens = loaded.special_tokens_map
        ends = dict.fromkeys((*source.stop_tokens, loaded.eos_token_id))
        self.stop_tokens = tuple(token for token in ends if token is not None and token < source.size)
        self.tokenizer = loaded.backend_tokenizer
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self._added = self.tokenizer.get_added_tokens_decoder()
        # Some fine-tunes mark the tags as special, and a reply without them could not be parsed.
        self.special = frozenset(
            token
            for token, added in self._added.items()
            if added.special and added.content not in _PARSED_TAGS
        )

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """The batch form of the call lets other threads run meanwhile."""
        return self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    def bytes_of(self, token: int) -> bytes:
        """A token may hold part of a character. One that only pads the model's vocabulary has no bytes."""
        if token in self._added:
            return self._added[token].content.encode()
        return (self.tokenizer.id_to_token(token) or "").translate(_TO_LATIN_1).encode("latin-1", "replace")

    @functools.cached_property
    def grammar_compiler(self) -> Any:
        """A grammar never allows a special token, except to stop: the reply would not show it."""
        try:
            import xgrammar
        except ImportError:
            fix = 'pip install ".[embedded]" in a clone of trtllm-qwen35'
            raise refusal("package-missing", "constrained replies need xgrammar", fix) from None
        tokens = [b"" if token in self.special else self.bytes_of(token) for token in range(self.size)]
        info = xgrammar.TokenizerInfo(tokens, vocab_size=self.size, stop_token_ids=list(self.stop_tokens))
        return xgrammar.GrammarCompiler(info, cache_limit_bytes=_GRAMMAR_CACHE_BYTES)


@functools.lru_cache(maxsize=1)
def cached_vocabulary(source: VocabularySource) -> Vocabulary:
    """A worker loads it only when a request needs it."""
    return Vocabulary(source)


atexit.register(cached_vocabulary.cache_clear)  # xgrammar reports its objects that outlive it as leaks.
