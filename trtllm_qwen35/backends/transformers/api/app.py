"""The routes, and how replies and errors go over HTTP."""

import contextlib
import json
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import torch
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, StreamingResponse
from starlette.responses import Response as HttpResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ....checkpoint.files import Json
from ....findings import Qwen35Error, log
from .choices import Chat, Choices, Completion
from .decisions import Decider
from .engine import Engine
from .requests import (
    BadRequest,
    Body,
    ChatRequest,
    CompletionRequest,
    DecisionRequest,
    ResponsesRequest,
    client_message,
)
from .responses import Response

Endpoint = Callable[[Request], Awaitable[HttpResponse]]
_Form = TypeVar("_Form", bound=Body)
_CLIENT_LEFT = 499


def _error(message: str, kind: str, field: str | None = None) -> Json:
    """OpenAI's form, and FastAPI's `detail`."""
    return {"error": {"message": message, "type": kind, "param": field, "code": None}, "detail": message}


def _failure(cause: Exception) -> Json:
    if isinstance(cause, Qwen35Error):
        log(cause.findings)
        return _error(client_message(cause), "server_error")
    return _error("the GPU's memory ran out; send a shorter prompt", "server_error")


def _bad_request(invalid: ValidationError) -> BadRequest:
    """Of a union's faults, the deepest is that of the form which the client meant."""
    fault = max(invalid.errors(), key=lambda one: len(one["loc"]))
    path = [
        str(step) for step in fault["loc"] if "[" not in str(step) and step not in ("str", "constrained-str")
    ]
    if fault["type"] == "extra_forbidden":
        return BadRequest(".".join(path), "this server does not support the field; leave it out")
    given = f", not {fault['input']!r:.60}" if fault["type"] == "literal_error" else ""
    return BadRequest(".".join(path) or "the body", fault["msg"] + given)


def _validated(form: type[_Form], body: bytes) -> _Form:
    try:
        return form.model_validate_json(body)
    except ValidationError as invalid:
        raise _bad_request(invalid) from invalid


def _refusal(refused: BadRequest) -> HttpResponse:
    return JSONResponse(_error(str(refused), "invalid_request_error", refused.field), 400)


def _event(data: Json | str) -> str:
    name = f"event: {data['type']}\n" if isinstance(data, dict) and "type" in data else ""
    return f"{name}data: {data if isinstance(data, str) else json.dumps(data)}\n\n"


async def _streamed(exchange: Choices | Response) -> AsyncIterator[str]:
    try:
        async for event in exchange.events():
            yield _event(event)
    except (Qwen35Error, torch.OutOfMemoryError) as cause:
        yield _event(_failure(cause))


async def _whole(exchange: Choices | Response, request: Request) -> HttpResponse:
    finished = []
    try:
        async with contextlib.aclosing(exchange.engine.run(exchange.job)) as choices:  # type: ignore[type-var]
            async for choice in choices:
                if await request.is_disconnected():
                    return HttpResponse(status_code=_CLIENT_LEFT)
                if choice.finish_reason:
                    finished.append(choice)
    except (Qwen35Error, torch.OutOfMemoryError) as cause:
        return JSONResponse(_failure(cause), 500)
    return JSONResponse(exchange.whole(finished))


def _generating(
    engine: Engine, form: type[Body], kind: Callable[[Engine, Any], Choices | Response]
) -> Endpoint:
    def prepare(body: bytes) -> Choices | Response:
        return kind(engine, _validated(form, body))

    async def endpoint(request: Request) -> HttpResponse:
        try:
            exchange = await run_in_threadpool(prepare, await request.body())
        except BadRequest as refused:
            return _refusal(refused)
        if exchange.job.request.stream:
            return StreamingResponse(_streamed(exchange), media_type="text/event-stream")
        return await _whole(exchange, request)

    return endpoint


def _deciding(engine: Engine) -> Endpoint:
    decider = Decider(engine)

    async def endpoint(request: Request) -> HttpResponse:
        try:
            asked = _validated(DecisionRequest, await request.body())
            async with engine.turn:
                return JSONResponse(await run_in_threadpool(decider.answer, asked))
        except BadRequest as refused:
            return _refusal(refused)
        except (Qwen35Error, torch.OutOfMemoryError) as cause:
            return JSONResponse(_failure(cause), 500)

    return endpoint


def _with_request_ids(app: ASGIApp) -> ASGIApp:
    """Each reply carries its request's `x-request-id`, or a new one."""

    async def tagged(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_tagged(message: Message) -> None:
            if message["type"] == "http.response.start":
                given = Headers(scope=scope).get("x-request-id")
                MutableHeaders(scope=message)["x-request-id"] = given or str(uuid.uuid4())
            await send(message)

        await app(scope, receive, send_tagged)

    return tagged


def make_app(engine: Engine) -> Starlette:
    listed = {"id": engine.name, "object": "model", "created": 0, "owned_by": "local"}
    loaded = _event({"status": "ready", "model": engine.name, "cached": True})
    return Starlette(
        routes=[
            Route("/v1/chat/completions", _generating(engine, ChatRequest, Chat), methods=["POST"]),
            Route("/v1/completions", _generating(engine, CompletionRequest, Completion), methods=["POST"]),
            Route("/v1/responses", _generating(engine, ResponsesRequest, Response), methods=["POST"]),
            Route("/v1/systemone", _deciding(engine), methods=["POST"]),
            Route(
                "/v1/models",
                lambda _: JSONResponse({"object": "list", "data": [listed]}),
                methods=["GET", "OPTIONS"],
            ),
            Route("/health", lambda _: JSONResponse({"status": "ok"})),
            # Clients of `transformers serve` call these two. The one model stays loaded.
            Route(
                "/load_model",
                lambda _: HttpResponse(loaded, media_type="text/event-stream"),
                methods=["POST"],
            ),
            Route("/reset", lambda _: JSONResponse({"status": "ok"}), methods=["POST"]),
        ],
        middleware=[Middleware(_with_request_ids)],
    )
