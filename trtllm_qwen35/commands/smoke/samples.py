"""Which tokens a server chose, from as much as its reply shows."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...findings import refusal
from .prompts import Prompt, Prompter
from .replies import Answer, Token

TOP_LOGPROBS = 5
_UNDERFLOW = -80.0  # servers write a sentinel for a probability that float32 can't hold


@dataclass(frozen=True, eq=False)
class Sample:
    prompt: Prompt
    answer: Answer
    tokens: tuple[int, ...]
    """The reply before any stop token."""
    exact: bool
    """Whether those are known to be the server's own, and not just its text encoded again."""
    ended: bool
    """Whether a stop token came next."""
    went_on: bool
    """Whether more came after that."""
    dropped: int
    """How many tokens were dropped, from the first one that could not be identified on."""
    logprobs: tuple[tuple[float, ...], ...]
    """For each token that has log-probabilities: its own, and then those of ranks two, three and so on."""


def _listed_ids(tokens: tuple[Token, ...], prompter: Prompter) -> Iterator[int]:
    """Yields token ids, up to the first token that is not a whole text of its own.

    Servers garble or skip a token that holds a part of a character.
    """
    for token in tokens:
        ids = prompter.encode(token.text) if token.id is None else (token.id,)
        if len(ids) != 1 or "\ufffd" in token.text:
            return
        if ids[0] < prompter.vocab_size and token.text not in ("", prompter.decode(*ids)):
            return
        yield ids[0]


def _logprobs(token: Token) -> tuple[float, ...]:
    """Returns a token's log-probability, and then its rivals' by rank, which needs no ids.

    A server that keys rivals by text may merge two and shift the ranks, so a short list is left out.
    """
    rivals = token.top_logprobs[1:TOP_LOGPROBS] if len(token.top_logprobs) >= TOP_LOGPROBS else ()
    return token.logprob, *(rival for rival in rivals if rival > _UNDERFLOW)


def sample_of(prompt: Prompt, answer: Answer, prompter: Prompter) -> Sample:
    ids, dropped = answer.token_ids, 0
    if ids is None and answer.tokens:
        ids = tuple(_listed_ids(answer.tokens, prompter))
        dropped = len(answer.tokens) - len(ids)
    exact = ids is not None
    if ids is None:
        intact = answer.text.partition("\ufffd")[0]
        ids, dropped = prompter.encode(intact), len(prompter.encode(answer.text[len(intact) :]))
    elif max(ids, default=0) >= prompter.vocab_size:
        message = f"the server gives token {max(ids)}, and this checkpoint has {prompter.vocab_size}"
        raise refusal("server-disagrees", message, "pass the checkpoint that the server was started on")
    end = next((place for place, token in enumerate(ids) if token in prompter.stops), len(ids))
    ended = end < len(ids) or (answer.finish_reason == "stop" and not dropped)
    logprobs = tuple(map(_logprobs, answer.tokens[: min(end + 1, len(ids))]))
    return Sample(prompt, answer, ids[:end], exact, ended, end + 1 < len(ids), dropped, logprobs)
