"""Times one streamed reply. The clock for decoding starts at its first token, after queueing and prefill."""

import contextlib
from collections.abc import Sequence

from ...checkpoint.files import Json
from ...findings import Qwen35Error
from . import texts
from .client import Client, Rejected
from .prompts import Prompter
from .replies import Chunk
from .report import Speed

# The first form that a server accepts is used. Only `include_usage` is OpenAI's own.
_OPTIONAL_FIELDS: tuple[Json, ...] = (
    {"ignore_eos": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    {"ignore_eos": True, "stream_options": {"include_usage": True}},
    {"stream_options": {"include_usage": True}},
)
_FEWEST_TOKENS = 8
_SHORTEST_SECONDS = 0.05  # a shorter stream can't be told from a finished reply that a proxy held back


def _stream(client: Client, prompt: str, max_tokens: int) -> list[Chunk]:
    for fields in _OPTIONAL_FIELDS:
        with contextlib.suppress(Rejected):
            return client.stream(prompt, max_tokens, **fields)
    return client.stream(prompt, max_tokens)


def _encoded_length(chunks: Sequence[Chunk], prompter: Prompter) -> int:
    return len(prompter.encode("".join(chunk.text or "" for chunk in chunks)))


def speed_of(chunks: Sequence[Chunk], prompter: Prompter, prompt_tokens: int, max_tokens: int) -> Speed:
    output = [chunk for chunk in chunks if chunk.text is not None]
    first = next((chunk.seconds for chunk in output if chunk.text or chunk.tokens_so_far), None)
    if first is None:
        return Speed("the server streamed no tokens")
    counted = chunks[-1].tokens_so_far or output[-1].tokens_so_far
    tokens = counted or min(_encoded_length(output, prompter), max_tokens)
    # Speculation, a stream interval or a proxy can deliver several tokens at first. None of them is timed.
    opening = [chunk for chunk in output if chunk.seconds <= first]
    untimed = opening[-1].tokens_so_far or max(_encoded_length(opening, prompter), len(opening))
    seconds = output[-1].seconds - first
    if tokens <= _FEWEST_TOKENS:
        return Speed(f"the streamed reply was too short to time, with {tokens} of {max_tokens} tokens")
    if seconds < _SHORTEST_SECONDS or tokens - untimed < _FEWEST_TOKENS:
        return Speed(f"the streamed reply of {tokens} tokens arrived almost at once")
    basis = f"one streamed reply of {tokens} tokens to a prompt of {prompt_tokens}, sent alone"
    if not counted:
        basis += "; the server gives no count, so its text was encoded again"
    return Speed(basis, (tokens - untimed) / seconds, first, tokens)


def measure_speed(client: Client, prompter: Prompter, max_tokens: int) -> Speed:
    """No failure is raised, since a server that can't be timed may still be right."""
    try:
        prompt = prompter.plain(texts.TIMED_OPENING)
        return speed_of(_stream(client, prompt.text, max_tokens), prompter, len(prompt.ids), max_tokens)
    except Qwen35Error as failed:
        return Speed(failed.findings[0].message)
