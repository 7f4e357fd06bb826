"""What goes wrong with a request. Each protocol writes these errors in its own format."""

import re
from dataclasses import replace

from pydantic import ValidationError

from ..findings import Qwen35Error

# Pydantic puts the name of a union's member in the path.
_TYPE_NAME = re.compile(r"str|constrained-str|int|bool|.*\[.*|[A-Z]\w+")


class ApiError(Exception):
    """The server's own failure, unless a subclass says otherwise."""

    status = 500
    field: str | None = None
    code: str | None = None


class Unavailable(ApiError):
    status = 503


class NotFound(ApiError):
    status = 404


class TooLarge(ApiError):
    status = 413


class BadRequest(ApiError):
    status = 400

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(f"{field}: {reason}")
        self.field = field


class PromptTooLong(BadRequest):
    """Agents shorten their history when they see this code, or the words "prompt is too long"."""

    code = "context_length_exceeded"

    def __init__(self, field: str, tokens: int | str, longest: int, context_length: int) -> None:
        reason = f"the context length is {context_length} tokens"
        if longest < context_length - 1:
            reason += ", but without chunked prefill the server's max_num_tokens limits a prompt"
        super().__init__(field, f"prompt is too long: {tokens} tokens > {longest} maximum; {reason}")


class DeadEnd(BadRequest):
    def __init__(self) -> None:
        super().__init__("response_format", "the request's grammar allows no token to come next")


def client_message(error: Qwen35Error) -> str:
    """Leaves out the finding's place, a path on the server which is not the client's business."""
    return str(replace(error.findings[0], place=""))


def bad_request(invalid: ValidationError) -> BadRequest:
    """Reports the validation error with the longest path, which in a union is the form the client meant."""
    fault = max(invalid.errors(), key=lambda one: len(one["loc"]))
    steps = list(map(str, fault["loc"]))
    path = ".".join(step for step in steps if not _TYPE_NAME.fullmatch(step))
    if fault["type"] == "extra_forbidden":
        path = path if path.endswith(steps[-1]) else f"{path}.{steps[-1]}".lstrip(".")
        return BadRequest(path[:200], "this server does not support the field; leave it out")
    given = f", not {fault['input']!r:.60}" if fault["type"] == "literal_error" else ""
    return BadRequest(path[:200] or "the body", fault["msg"].removeprefix("Value error, ") + given)
