"""One HTTP exchange: no proxy, no redirect, a bounded reply and a firm time limit."""

import errno
import functools
import json
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass

import httpx

from ...checkpoint.files import Json

# Where `localhost` also names an IPv6 address that is disabled, that address's error can hide the refusal.
_NOTHING_LISTENS = (errno.ECONNREFUSED, errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


@dataclass(frozen=True)
class Response:
    status: int
    body: bytes
    arrivals: tuple[tuple[float, int], ...]
    """Each pair holds the seconds since the request was sent, and the body's length at that time."""


class _ReadMonitor:
    """Makes up for two things that httpx lacks, through its `trace` extension.

    Its timeout starts again with every read, so it would wait for a trickle for ever. And it reports a
    server that hangs up in silence in the same way as one that speaks another protocol.

    It also times the reads, so that whatever arrives together has one time, however long it takes to parse.
    """

    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self.received = 0
        self.sent_at = self.read_at = time.perf_counter()

    def trace(self, event: str, info: Json) -> None:
        if event in ("connection.connect_tcp.complete", "connection.start_tls.complete"):
            stream = info["return_value"]
            stream.read = functools.partial(self._read, stream.read)
        elif event == "http11.send_request_headers.started":
            self.sent_at = time.perf_counter()

    def _read(self, read: Callable[[int, float], bytes], max_bytes: int, timeout: float) -> bytes:
        remaining = self._deadline - time.monotonic()
        if remaining <= 0:
            raise httpx.ReadTimeout("timed out")
        data = read(max_bytes, remaining)
        self.read_at = time.perf_counter()
        self.received += len(data)
        return data


def nothing_listens(failure: BaseException | None) -> bool:
    """Tell a closed port from an unknown host or a TLS failure, for which httpx raises the same error."""
    while failure is not None and not isinstance(failure, OSError):
        failure = failure.__cause__ or failure.__context__
    return failure is not None and failure.errno in _NOTHING_LISTENS


def exchange(
    url: str, request: Json | None, *, key: str, tls: ssl.SSLContext, timeout: float, max_bytes: int
) -> Response:
    """The body is cut off once it is longer than `max_bytes`. Failures are raised as httpx's errors."""
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if key:
        headers["Authorization"] = f"Bearer {key}"
    method, content = ("GET", None) if request is None else ("POST", json.dumps(request))
    monitor, body = _ReadMonitor(timeout), bytearray()
    lengths: dict[float, int] = {}
    try:
        with (
            httpx.Client(headers=headers, verify=tls, timeout=timeout, trust_env=False) as client,
            client.stream(method, url, content=content, extensions={"trace": monitor.trace}) as response,
        ):
            for chunk in response.iter_raw():
                body += chunk
                lengths[monitor.read_at - monitor.sent_at] = len(body)
                if len(body) > max_bytes:
                    break
    except httpx.RemoteProtocolError as cause:
        if not monitor.received:
            raise httpx.ReadError(str(cause)) from cause
        raise
    return Response(response.status_code, bytes(body), tuple(lengths.items()))
