"""One HTTP exchange: no proxy, no redirect, a bounded reply and a firm time limit."""

import functools
import json
import ssl
import time
from collections.abc import Callable

import httpx

from ...checkpoint.files import Json


class _ReadMonitor:
    """Makes up for two things that httpx lacks, through its `trace` extension.

    Its timeout starts again with every read, so it would wait for a trickle for ever. And it reports a
    server that hangs up in silence in the same way as one that speaks another protocol.
    """

    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self.received = 0

    def trace(self, event: str, info: Json) -> None:
        if event in ("connection.connect_tcp.complete", "connection.start_tls.complete"):
            stream = info["return_value"]
            stream.read = functools.partial(self._read, stream.read)

    def _read(self, read: Callable[[int, float], bytes], max_bytes: int, timeout: float) -> bytes:
        remaining = self._deadline - time.monotonic()
        if remaining <= 0:
            raise httpx.ReadTimeout("timed out")
        data = read(max_bytes, remaining)
        self.received += len(data)
        return data


def exchange(
    url: str, request: Json | None, *, key: str, tls: ssl.SSLContext, timeout: float, max_bytes: int
) -> tuple[int, bytes]:
    """The status and the body, which is cut off once it is longer than `max_bytes`. Raises httpx's errors."""
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if key:
        headers["Authorization"] = f"Bearer {key}"
    method, content = ("GET", None) if request is None else ("POST", json.dumps(request))
    monitor, body = _ReadMonitor(timeout), bytearray()
    try:
        with (
            httpx.Client(headers=headers, verify=tls, timeout=timeout, trust_env=False) as client,
            client.stream(method, url, content=content, extensions={"trace": monitor.trace}) as response,
        ):
            for chunk in response.iter_raw():
                body += chunk
                if len(body) > max_bytes:
                    break
    except httpx.RemoteProtocolError as cause:
        if not monitor.received:
            raise httpx.ReadError(str(cause)) from cause
        raise
    return response.status_code, bytes(body)
