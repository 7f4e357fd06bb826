"""What the API asks of an engine: token ids and settings go in, and tokens come out."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..sampling.settings import Sampling


class Prompt(NamedTuple):
    token_ids: list[int]
    media: Any = None
    """Whatever the engine's `prepare_media` made of the prompt's images and video."""


@dataclass(frozen=True)
class Generation:
    """The request for one reply."""

    prompt: Prompt
    sampling: Sampling
    max_tokens: int
    cache_salt: str | None = None


class Token(NamedTuple):
    id: int
    logprob: float = 0.0
    likeliest: Sequence[tuple[int, float]] = ()
    """Tokens with their log-probabilities, the likeliest first. These two follow `Sampling.logprobs`."""


class Output(NamedTuple):
    """The tokens that are new, and the reply's counts so far."""

    tokens: Sequence[Token]
    steps: int
    cached_tokens: int = 0


class Rounding(NamedTuple):
    """What an engine rounds to fewer than 16 bits, beside the weights. `smoke --url` allows for no more."""

    activation_bits: int = 16
    kv_cache_bits: int = 16
    w4a4: bool = False
    """Whether weight-only NVFP4 gets 4-bit activations too."""


class Generator(ABC):
    rounding = Rounding()
    context_length: int
    longest_prompt: int
    """A prompt must be shorter than `context_length`, and without chunked prefill must fit a step."""
    default_max_tokens: int
    media_refusals: Mapping[str, str]
    """For `image` or `video`, the reason why the engine does not take it."""

    @abstractmethod
    def prepare_media(
        self, text: str, media: Mapping[str, list[Any]], encode: Callable[[str], list[int]]
    ) -> Prompt:
        """`text` has a placeholder for each item. An image is Pillow's, and a video is its file's bytes."""

    @abstractmethod
    def generate(self, generation: Generation, http_request: Any) -> AsyncGenerator[Output, None]:
        """Yields outputs until a stop token or the length limit, or raises `ApiError`.

        Closing it aborts the reply.
        """

    async def true_context_length(self) -> int:
        """An engine whose cache may hold less than `context_length` finds that out here."""
        return self.context_length

    async def failure(self) -> str | None:
        """Why the engine can no longer generate, if that is so."""
        return None

    def metrics(self) -> bytes:
        """The engine's own Prometheus metrics."""
        return b""
