"""How a request's body comes in, and how its reply goes out: whole, or as a stream of events."""

import asyncio
import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..checkpoint.files import Json
from ..findings import size
from .errors import ApiError, TooLarge, bad_request
from .fields import Body
from .protocols.exchange import Exchange, compact_json
from .reply import Delta, joined
from .service import Run, Service, Sink, unexpected

MOST_BODY_BYTES = 96 << 20
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_T = TypeVar("_T")


def json_response(body: Json, status: int = 200) -> Response:
    return Response(compact_json(body), status, media_type="application/json")


async def read_request(request: Request, form: type[Body], prepare: Callable[[Any], _T]) -> _T:
    """Validates the body and passes it to `prepare`, in a thread."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MOST_BODY_BYTES:
            raise TooLarge(f"the request has more than {size(MOST_BODY_BYTES)}")

    def validate_and_prepare() -> _T:
        try:
            return prepare(form.model_validate_json(body))
        except ValidationError as invalid:
            raise bad_request(invalid) from invalid
        except ApiError:
            raise
        except Exception as cause:
            raise unexpected(cause) from cause

    return await run_in_threadpool(validate_and_prepare)


async def _abort_when_client_leaves(receive: Receive, run: Run) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    run.abort(ClientDisconnect())


class _Stream:
    """The headers wait for the first token, so that whatever the engine refuses gets its HTTP status."""

    def __init__(self, exchange: Exchange, send: Send) -> None:
        self._exchange, self._send, self.has_begun = exchange, send, False

    async def add(self, delta: Delta) -> None:
        opening = ""
        if not self.has_begun:
            self.has_begun, opening = True, "".join(self._exchange.opening(delta))
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        body = (opening + "".join(self._exchange.events(delta))).encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def end(self, events: Iterable[str]) -> None:
        await self._send({"type": "http.response.body", "body": "".join(events).encode()})


class WholeReplies:
    def __init__(self) -> None:
        self._deltas: dict[int, list[Delta]] = collections.defaultdict(list)

    async def add(self, delta: Delta) -> None:
        self._deltas[delta.reply].append(delta)

    def joined(self) -> list[Delta]:
        return [joined(self._deltas[index]) for index in sorted(self._deltas)]


class GeneratingEndpoint:
    """An ASGI application, because a reply must stop when its client leaves, streamed or not."""

    def __init__(self, service: Service, protocol: type[Exchange]) -> None:
        self._service, self._protocol = service, protocol

    async def _generate(self, exchange: Exchange, sink: Sink, request: Request) -> None:
        with self._service.running(exchange.job, sink, request) as run:
            watcher = asyncio.create_task(_abort_when_client_leaves(request.receive, run))
            try:
                await run.finished()
            finally:
                watcher.cancel()

    async def _answer(self, request: Request, send: Send) -> None:
        exchange = await read_request(
            request, self._protocol.form, functools.partial(self._protocol, self._service)
        )
        if not exchange.job.request.stream:
            replies = WholeReplies()
            await self._generate(exchange, replies.add, request)
            return await json_response(exchange.whole(replies.joined()))(request.scope, request.receive, send)
        stream = _Stream(exchange, send)
        try:
            await self._generate(exchange, stream.add, request)
        except ApiError as error:
            if not stream.has_begun:
                raise
            await stream.end(exchange.error_events(error))
        else:
            await stream.end(exchange.closing())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._answer(Request(scope, receive), send)
        except ApiError as error:
            await json_response(self._protocol.error_body(error), error.status)(scope, receive, send)
        except ClientDisconnect:
            pass
