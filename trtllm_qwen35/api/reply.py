"""Follows one reply: its tokens go in, and its parsed text comes out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..sampling.vocabulary import Vocabulary
from .detokenizer import Detokenizer
from .generator import Output, Token
from .prompts import Job
from .reply_parser import Piece, ReplyParser, merged


@dataclass(frozen=True)
class Ending:
    reason: str
    """One of `stop`, `length` and `tool_calls`."""
    stop: str | int | None
    """The stop string or the request's own stop token that ended the reply."""
    tokens: int
    reasoning_tokens: int
    tokens_per_step: float


class Delta(NamedTuple):
    """What a step added to one of a job's replies."""

    reply: int
    pieces: Sequence[Piece]
    tokens: Sequence[Token]
    cached_tokens: int
    ending: Ending | None = None


def joined(deltas: Sequence[Delta]) -> Delta:
    """All of one reply's deltas as one."""
    pieces = merged(piece for delta in deltas for piece in delta.pieces)
    return deltas[-1]._replace(pieces=pieces, tokens=[token for delta in deltas for token in delta.tokens])


class Reply:
    def __init__(self, job: Job, index: int, vocabulary: Vocabulary) -> None:
        self._request, self._index, self._generation = job.request, index, job.generations[index]
        self._detokenizer, self._parser = Detokenizer(vocabulary, job.request), ReplyParser(job.reply_format)
        self.steps = self._length = self._reasoning_length = self._cached_tokens = 0

    @property
    def _may_stop(self) -> bool:
        return self._length > self._request.min_tokens

    def add(self, output: Output) -> Delta:
        """Tokens that speculation accepted beyond the reply's end are left out."""
        self.steps, self._cached_tokens = output.steps, output.cached_tokens
        pieces: list[Piece] = []
        for count, token in enumerate(output.tokens, 1):
            self._length += 1
            is_stop = token.id in self._generation.sampling.stop_tokens
            shows_stop = self._request.include_stop_str_in_output and token.id in self._request.stop_token_ids
            if not is_stop or shows_stop:
                was_reasoning = self._parser.in_reasoning
                pieces += self._parser.feed(self._detokenizer.add(token.id, self._may_stop))
                self._reasoning_length += was_reasoning or self._parser.in_reasoning
            stopped = is_stop or self._detokenizer.stop_string is not None or self._parser.wants_no_more
            if stopped or self._length == self._generation.max_tokens:
                return self.end(pieces, output.tokens[:count], stopped)
        return Delta(self._index, pieces, output.tokens, self._cached_tokens)

    def end(self, pieces: Sequence[Piece] = (), tokens: Sequence[Token] = (), stopped: bool = False) -> Delta:
        text = self._detokenizer.finish(self._may_stop)
        stop: str | int | None = self._detokenizer.stop_string
        pieces = [*pieces, *self._parser.feed(text, ended=True, ends_turn=stopped and not stop)]
        reason = "length"
        if stopped or stop:
            reason = "tool_calls" if 0 < self._parser.calls == self._parser.finished_calls else "stop"
        if tokens and tokens[-1].id in self._request.stop_token_ids:
            stop = stop or tokens[-1].id
        ending = Ending(reason, stop, self._length, self._reasoning_length, self._length / max(self.steps, 1))
        return Delta(self._index, pieces, tokens, self._cached_tokens, ending)
