"""What the routes need of a protocol."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import pydantic_core

from ...checkpoint.files import Json
from ..errors import ApiError
from ..fields import GenerationFields
from ..prompts import Job
from ..reply import Delta
from ..service import Service


def compact_json(data: Json) -> str:
    """Pydantic's encoder is faster than the standard one, and this runs for every token."""
    return pydantic_core.to_json(data, inf_nan_mode="null").decode()


def data_event(data: Json) -> str:
    return f"data: {compact_json(data)}\n\n"


def named_event(data: Json) -> str:
    return f"event: {data['type']}\n{data_event(data)}"


def openai_error(error: ApiError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": str(error), "type": kind, "param": error.field, "code": error.code}}


class Exchange(ABC):
    """One request, ready to run. A stream is `opening`, then `events` for each delta, and then `closing`."""

    form: ClassVar[type[GenerationFields]]
    job: Job

    @abstractmethod
    def __init__(self, service: Service, request: Any) -> None:
        """Prepares the request's job. This runs in a thread, and may raise `BadRequest`."""

    @staticmethod
    def error_body(error: ApiError) -> Json:
        return openai_error(error)

    @abstractmethod
    def whole(self, replies: Sequence[Delta]) -> Json:
        """Returns the body of an unstreamed response. Each delta holds all of one reply."""

    def opening(self, first: Delta) -> Iterator[str]:
        return iter(())

    @abstractmethod
    def events(self, delta: Delta) -> Iterator[str]: ...

    def closing(self) -> Iterator[str]:
        return iter(())

    def error_events(self, error: ApiError) -> Iterator[str]:
        yield data_event(self.error_body(error))


def described_token(service: Service, token: int, logprob: float) -> Json:
    """JSON has no infinity, so a token that can't occur gets OpenAI's -9999."""
    data = service.vocabulary.bytes_of(token)
    return {"token": data.decode(errors="replace"), "logprob": max(-9999.0, logprob), "bytes": list(data)}


def described_tokens(service: Service, delta: Delta) -> list[Json]:
    return [
        described_token(service, token.id, token.logprob)
        | {"top_logprobs": [described_token(service, *rival) for rival in token.likeliest]}
        for token in delta.tokens
    ]
