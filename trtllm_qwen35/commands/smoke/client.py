"""Asks an OpenAI-compatible server, and turns each way that this can fail into a finding."""

import contextlib
import json
import os
import ssl
import urllib.parse
from collections.abc import Iterator

import httpx

from ...checkpoint.files import Json, first_line
from ...findings import Qwen35Error, error, refusal
from . import API_KEY_VARIABLE, replies
from .replies import Answer as Answer
from .replies import ToolCall as ToolCall
from .transport import exchange

MAX_REPLY_BYTES = 16 << 20
_URL_FIX = "pass the server's base address, such as http://localhost:8000"


class Rejected(Qwen35Error):
    """The server works, and won't take this request."""


class Client:
    """Raises `Qwen35Error`, and `Rejected` for a request that the server refuses."""

    def __init__(self, url: str, model: str | None, timeout: float) -> None:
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
        self.model = model or self._first_model()

    def complete(self, prompt: str, max_tokens: int, **more: object) -> Answer:
        return self._ask("/completions", None, {"prompt": prompt, "max_tokens": max_tokens, **more})

    def chat(self, messages: list[Json], max_tokens: int, *, stream: bool, **more: object) -> Answer:
        request = {"messages": messages, "max_tokens": max_tokens, "stream": stream, **more}
        return self._ask("/chat/completions", "delta" if stream else "message", request)

    def _first_model(self) -> str:
        body = self._fetch("/models", None)
        with self._parsing("/models", body):
            names = replies.model_names(json.loads(body))
        if not names:
            raise refusal("server-malformed", "the server lists no model", "pass --model", self.url)
        return names[0]

    def _ask(self, path: str, part: str | None, request: Json) -> Answer:
        body = self._fetch(path, {"model": self.model, "temperature": 0, **request})
        with self._parsing(path, body):
            events = list(replies.stream_events(body)) if part == "delta" else [json.loads(body)]
            for event in events:
                if isinstance(event, dict) and event.get("error"):
                    message = f"the server reports an error: {self._excerpt(json.dumps(event['error']))}"
                    raise refusal("server-error", message, "see the server's log", self.url + path)
            return replies.assemble(events, part)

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

    def _fetch(self, path: str, request: Json | None) -> str:
        place = self.url + path
        try:
            status, data = exchange(
                place, request, key=self._key, tls=self._tls, timeout=self._timeout, max_bytes=MAX_REPLY_BYTES
            )
        except httpx.TimeoutException:
            message = f"the server had not answered after {self._timeout:g} seconds"
            raise refusal(
                "server-timeout", message, "see the server's log, or raise --timeout", place
            ) from None
        except (httpx.NetworkError, httpx.InvalidURL, UnicodeError) as cause:
            message = f"the connection failed: {self._excerpt(first_line(cause))}"
            fix = "check the address, and that the server has finished starting and is still running"
            raise refusal("server-unreachable", message, fix, place) from None
        except httpx.HTTPError as cause:
            message = f"the reply is not valid HTTP: {self._excerpt(first_line(cause))}"
            raise refusal("server-malformed", message, _URL_FIX, place) from None
        if len(data) > MAX_REPLY_BYTES:
            raise refusal("server-malformed", "the reply does not end", _URL_FIX, place)
        body = data.decode(errors="replace")
        if status == 200:
            # A placeholder such as `none` is no secret, and may well be a word of the reply.
            return body.replace(self._key, "<API key>") if len(self._key) >= 12 else body
        message = f"the server answers HTTP {status}: {self._excerpt(body)}"
        if status in (401, 403):
            raise refusal("server-unauthorized", message, f"set {API_KEY_VARIABLE} to its API key", place)
        if status in (400, 413, 422):
            fix = "see the server's log; --model chooses the model, and --max_tokens the reply's length"
            raise Rejected(error("server-error", message, fix, place))
        fixes = {3: "redirects are not followed: pass the final address", 4: f"{_URL_FIX}, and check --model"}
        raise refusal("server-error", message, fixes.get(status // 100, "see the server's log"), place)
