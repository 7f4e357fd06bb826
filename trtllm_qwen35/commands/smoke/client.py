"""Asks an OpenAI-compatible server, and turns each way that this can fail into a finding."""

import contextlib
import dataclasses
import functools
import json
import os
import ssl
import time
import urllib.parse
from collections.abc import Iterator

import httpx
from pydantic import TypeAdapter

from ...api.generator import Rounding
from ...checkpoint.files import Json, first_line
from ...findings import Finding, Qwen35Error, error, logger, refusal
from . import API_KEY_VARIABLE, replies
from .replies import Answer as Answer
from .replies import ToolCall as ToolCall
from .transport import Response, exchange, nothing_listens

MAX_REPLY_BYTES = 16 << 20
_POLL_SECONDS = 0.5
_OUR_OWNER = "trtllm-qwen35"
_URL_FIX = "pass the server's base address, such as http://localhost:8000"


class Rejected(Qwen35Error):
    """The server works, and won't take this request."""


class _Starting(Qwen35Error):
    """The request failed as it does while a server starts."""


class Client:
    """Raises `Qwen35Error`, and `Rejected` for a request that the server refuses.

    A server that is still starting gets `wait` seconds in all, until it has answered one request for a reply.
    """

    def __init__(self, url: str, model: str | None, timeout: float, wait: float = 0) -> None:
        try:
            address = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
            host, _ = address.hostname, address.port  # reading the port validates it
            valid = address.scheme in ("http", "https") and host and url.isprintable() and " " not in url
        except ValueError:
            valid = False
        # The address is not repeated, since it may hold a secret.
        if not valid or "@" in address.netloc or address.query:
            message = "the URL must be http or https, with a host, and without a password or a query"
            raise refusal("option-invalid", message, f"{_URL_FIX}; a key goes in {API_KEY_VARIABLE}")
        self._key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            message = f"{API_KEY_VARIABLE} has characters that an HTTP header can't hold"
            raise refusal("option-invalid", message, "set it to the key alone")
        root = address.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
        self.url = f"{address.scheme}://{address.netloc}" + urllib.parse.quote(f"{root}/v1", "/%:@")
        self._timeout = timeout
        self._tls = ssl.create_default_context()  # httpx's own ignores the system's certificates
        self._wait = wait
        self._waiting_since: float | None = None
        self.model = model or self._first_model()

    def complete(self, prompt: str, max_tokens: int, **more: object) -> Answer:
        return self._ask("/completions", None, {"prompt": prompt, "max_tokens": max_tokens, **more})

    def chat(self, messages: list[Json], max_tokens: int, *, stream: bool, **more: object) -> Answer:
        request = {"messages": messages, "max_tokens": max_tokens, "stream": stream, **more}
        return self._ask("/chat/completions", "delta" if stream else "message", request)

    def stream(self, prompt: str, max_tokens: int, **more: object) -> list[replies.Chunk]:
        """Stream a completion, and note when each event arrives. A reply that is no stream has none."""
        path, request = "/completions", {"prompt": prompt, "max_tokens": max_tokens, "stream": True, **more}
        response = self._fetch(path, self._greedy(request))
        chunks, start = [], 0
        with self._parsing(path, self._text(response.body)):
            for seconds, length in response.arrivals:
                end = max(response.body.rfind(b"\n", start, length) + 1, start)  # a read may end mid-line
                for event in replies.stream_events(self._text(response.body[start:end])):
                    self._stop_on_error(path, event)
                    chunks.append(replies.chunk_of(event, seconds))
                start = end
        return chunks

    @functools.cached_property
    def is_ours(self) -> bool:
        """This package's own servers, which need no parser flags, name it as their model's owner."""
        try:
            listed = replies.models(json.loads(self._fetch("/models", None).body))
            return any(model.owned_by == _OUR_OWNER for model in listed)
        except (Qwen35Error, ValueError, RecursionError):
            return False

    @functools.cached_property
    def rounding(self) -> Rounding | None:
        """What the server says that it rounds. Only this package's servers say so; others give None."""
        try:
            stated = json.loads(self._fetch("/models", None).body)["data"][0]["rounding"]
            return TypeAdapter(Rounding).validate_python(stated)
        except (Qwen35Error, ValueError, LookupError, TypeError, RecursionError):
            return None

    def _greedy(self, request: Json) -> Json:
        return {"model": self.model, "temperature": 0, **request}

    def _first_model(self) -> str:
        body = self._text(self._fetch("/models", None).body)
        with self._parsing("/models", body):
            names = [model.id for model in replies.models(json.loads(body))]
        if not names:
            raise refusal("server-malformed", "the server lists no model", "pass --model", self.url)
        return names[0]

    def _ask(self, path: str, part: str | None, request: Json) -> Answer:
        body = self._text(self._fetch(path, self._greedy(request)).body)
        with self._parsing(path, body):
            events = list(replies.stream_events(body)) if part == "delta" else [json.loads(body)]
            for event in events:
                self._stop_on_error(path, event)
            return replies.assemble(events, part)

    def _stop_on_error(self, path: str, event: object) -> None:
        if isinstance(event, dict) and event.get("error"):
            message = f"the server reports an error: {self._excerpt(json.dumps(event['error']))}"
            raise refusal("server-error", message, "see the server's log", self.url + path)

    def _text(self, data: bytes) -> str:
        text = data.decode(errors="replace")
        # A placeholder such as `none` is no secret, and may well be a word of the reply.
        return text.replace(self._key, "<API key>") if len(self._key) >= 12 else text

    def _excerpt(self, text: str) -> str:
        for spelling in filter(None, (self._key, json.dumps(self._key)[1:-1])):
            text = text.replace(spelling, "<API key>")
        return " ".join(text.split())[:300] or "(nothing)"

    @contextlib.contextmanager
    def _parsing(self, path: str, body: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, RecursionError) as cause:
            message = f"the reply is not in OpenAI's format ({replies.fault(cause)}): {self._excerpt(body)}"
            raise refusal("server-malformed", message, _URL_FIX, self.url + path) from None

    def _fetch(self, path: str, request: Json | None) -> Response:
        while True:
            try:
                response = self._fetch_once(path, request)
            except _Starting as starting:
                if not self._wait:
                    raise
                self._pause(starting.findings[0])
            else:
                if request is not None:  # a server may list its model while it still loads it
                    self._wait = 0
                return response

    def _pause(self, failure: Finding) -> None:
        """Sleep until the next attempt, or raise `failure` if the wait is over."""
        if self._waiting_since is None:
            self._waiting_since = time.monotonic()
            notice = "waiting up to %g seconds for the server at %s to start (--wait sets the limit)"
            logger.info(notice, self._wait, self.url)
        remaining = self._waiting_since + self._wait - time.monotonic()
        if remaining <= 0:
            message = f"the server had not started after {self._wait:g} seconds; {failure.message}"
            fix = "check the address and the server's log, and raise --wait if it is still starting"
            raise Qwen35Error(dataclasses.replace(failure, message=message, fix=fix)) from None
        time.sleep(min(_POLL_SECONDS, remaining))

    def _fetch_once(self, path: str, request: Json | None) -> Response:
        place = self.url + path
        try:
            response = exchange(
                place, request, key=self._key, tls=self._tls, timeout=self._timeout, max_bytes=MAX_REPLY_BYTES
            )
        except httpx.TimeoutException:
            message = f"the server had not answered after {self._timeout:g} seconds"
            fix = "see the server's log, or raise --timeout"
            raise refusal("server-timeout", message, fix, place) from None
        except (httpx.NetworkError, httpx.InvalidURL, UnicodeError) as cause:
            message = f"the connection failed: {self._excerpt(first_line(cause))}"
            fix = "check the address, and that the server has finished starting and is still running"
            kind = _Starting if nothing_listens(cause) else Qwen35Error
            raise kind(error("server-unreachable", message, fix, place)) from None
        except httpx.HTTPError as cause:
            message = f"the reply is not valid HTTP: {self._excerpt(first_line(cause))}"
            raise refusal("server-malformed", message, _URL_FIX, place) from None
        if len(response.body) > MAX_REPLY_BYTES:
            raise refusal("server-malformed", "the reply does not end", _URL_FIX, place)
        status = response.status
        if status == 200:
            return response
        message = f"the server answers HTTP {status}: {self._excerpt(response.body.decode(errors='replace'))}"
        if status == 503:
            raise _Starting(error("server-error", message, "see the server's log", place))
        if status in (401, 403):
            raise refusal("server-unauthorized", message, f"set {API_KEY_VARIABLE} to its API key", place)
        if status in (400, 413, 422):
            fix = "see the server's log; --model chooses the model, and --max_tokens the reply's length"
            raise Rejected(error("server-error", message, fix, place))
        fixes = {3: "redirects are not followed: pass the final address", 4: f"{_URL_FIX}, and check --model"}
        raise refusal("server-error", message, fixes.get(status // 100, "see the server's log"), place)
