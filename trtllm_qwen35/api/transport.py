"""How a request's body comes in, and how its reply goes out: whole, or as a stream of events."""

import asyncio
import collections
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
from .service import Run, Service, unexpected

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


async def _fail_when_client_leaves(receive: Receive, run: Run) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    run.fail(ClientDisconnect())


async def _send_events(send: Send, events: Iterable[str], more: bool = True) -> None:
    await send({"type": "http.response.body", "body": "".join(events).encode(), "more_body": more})


async def _stream(exchange: Exchange, run: Run, send: Send) -> None:
    """The headers wait for the first token, so that whatever the engine refuses gets its HTTP status."""
    deltas = await run.next_deltas()
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    await _send_events(send, exchange.opening(deltas[0]))
    try:
        while deltas:
            await _send_events(send, [event for delta in deltas for event in exchange.events(delta)])
            deltas = await run.next_deltas()
    except ApiError as error:
        await _send_events(send, exchange.error_events(error), more=False)
    else:
        await _send_events(send, exchange.closing(), more=False)


async def whole_replies(run: Run) -> list[Delta]:
    by_reply = collections.defaultdict(list)
    while deltas := await run.next_deltas():
        for delta in deltas:
            by_reply[delta.reply].append(delta)
    return [joined(by_reply[index]) for index in sorted(by_reply)]


class GeneratingEndpoint:
    """An ASGI application, because a reply must stop when its client leaves, streamed or not."""

    def __init__(self, service: Service, protocol: type[Exchange]) -> None:
        self._service, self._protocol = service, protocol

    async def _answer(self, request: Request, send: Send) -> None:
        exchange = await read_request(
            request, self._protocol.form, lambda form: self._protocol(self._service, form)
        )
        with self._service.running(exchange.job, request) as run:
            watcher = asyncio.create_task(_fail_when_client_leaves(request.receive, run))
            try:
                if exchange.job.request.stream:
                    return await _stream(exchange, run, send)
                response = json_response(exchange.whole(await whole_replies(run)))
            finally:
                watcher.cancel()
        await response(request.scope, request.receive, send)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._answer(Request(scope, receive), send)
        except ApiError as error:
            await json_response(self._protocol.error_body(error), error.status)(scope, receive, send)
        except ClientDisconnect:
            pass
