"""The routes, and putting them in an application: a new one, or the host's."""

import asyncio
import contextlib
import functools
import signal
import threading
from collections.abc import AsyncIterator, Callable
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ..checkpoint.files import Json
from .errors import ApiError, NotFound, Unavailable
from .fields import GenerationFields
from .generator import Prompt
from .prompts import Replies
from .protocols.chat import Chat
from .protocols.completions import Completion
from .protocols.exchange import Exchange, openai_error
from .protocols.messages import Messages, count_tokens
from .protocols.responses import Response as Responses
from .service import Service
from .transport import GeneratingEndpoint, WholeReplies, json_response, read_request

PROMETHEUS_PATH = "/prometheus/metrics"
_PROTOCOLS: dict[str, type[Exchange]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completion,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}


def _failed(error: ApiError) -> Response:
    return json_response(openai_error(error), error.status)


async def _model(service: Service) -> Json:
    """Returns the model's entry, with the fields of both OpenAI's form and Anthropic's."""
    return {
        "id": service.name,
        "object": "model",
        "created": 0,
        "owned_by": "trtllm-qwen35",
        "max_model_len": await service.generator.true_context_length(),
        "rounding": service.generator.rounding._asdict(),
        "type": "model",
        "display_name": service.name,
        "created_at": "1970-01-01T00:00:00Z",
    }


async def _models(service: Service, _request: Request) -> Response:
    return json_response({"object": "list", "data": [await _model(service)], "has_more": False})


async def _one_model(service: Service, request: Request) -> Response:
    # Clients drop the slash at the start of a name that is a path.
    if request.path_params["name"].lstrip("/") == service.name.lstrip("/"):
        return json_response(await _model(service))
    return _failed(NotFound(f"this server's only model is {service.name}"))


async def _count_tokens(service: Service, request: Request) -> Response:
    try:
        return json_response(
            await read_request(request, Messages.form, functools.partial(count_tokens, service))
        )
    except ApiError as error:
        return json_response(Messages.error_body(error), error.status)


async def _stored_response(service: Service, request: Request) -> Response:
    id_ = request.path_params["response_id"]
    if request.method == "DELETE":
        if service.responses.remove(id_):
            return json_response({"id": id_, "object": "response", "deleted": True})
    elif stored := service.responses.get(id_):
        return json_response(stored.body)
    return _failed(NotFound("no such response is stored"))


async def _health(service: Service, _request: Request) -> Response:
    failure = await service.failure()
    return _failed(Unavailable(failure)) if failure else json_response({"status": "ok"})


async def _health_generate(service: Service, request: Request) -> Response:
    job = service.prompts.completion_job(GenerationFields(), [Prompt([0])], Replies(max_tokens=1), None)
    try:
        with service.running(job, WholeReplies().add, request) as run:
            await run.finished()
    except ApiError as error:
        return _failed(error)
    return json_response({"status": "ok"})


async def _metrics(service: Service, _request: Request) -> Response:
    text = service.metrics.exposition() + service.generator.metrics()
    return Response(text, media_type="text/plain; version=0.0.4")


def _routes(service: Service) -> list[Route]:
    plain: dict[str, tuple[Callable[..., Any], list[str]]] = {
        "/v1/messages/count_tokens": (_count_tokens, ["POST"]),
        "/v1/responses/{response_id}": (_stored_response, ["GET", "DELETE"]),
        "/v1/models": (_models, ["GET", "OPTIONS"]),
        "/v1/models/{name:path}": (_one_model, ["GET"]),
        "/health": (_health, ["GET"]),
        "/health_generate": (_health_generate, ["GET"]),
        PROMETHEUS_PATH: (_metrics, ["GET"]),
    }
    return [
        *(
            Route(path, GeneratingEndpoint(service, kind), methods=["POST"])
            for path, kind in _PROTOCOLS.items()
        ),
        *(
            Route(path, functools.partial(answer, service), methods=methods)
            for path, (answer, methods) in plain.items()
        ),
    ]


def _follow_signals(service: Service) -> None:
    """Begins our shutdown on the signals whose handlers Uvicorn has set by now.

    On its own, Uvicorn would wait for streams without end, or cut them off without an error.
    """
    loop = asyncio.get_running_loop()

    def stop(uvicorns: Callable[..., Any], *args: Any) -> None:
        loop.call_soon_threadsafe(service.begin_shutdown)
        uvicorns(*args)

    for number in (signal.SIGTERM, signal.SIGINT):
        if callable(handler := signal.getsignal(number)):
            signal.signal(number, functools.partial(stop, handler))


def mount(service: Service, app: Starlette) -> None:
    """Our routes take the place of any that the application has at the same paths."""
    ours, lifespan = _routes(service), app.router.lifespan_context
    paths = {route.path for route in ours}
    others = [route for route in app.routes if getattr(route, "path", "") not in paths]
    app.router.routes[:] = [*ours, *others]

    @contextlib.asynccontextmanager
    async def following_signals(application: Any) -> AsyncIterator[Any]:
        if threading.current_thread() is threading.main_thread():
            _follow_signals(service)
        async with lifespan(application) as state:
            yield state

    app.router.lifespan_context = following_signals


def make_app(service: Service) -> Starlette:
    app = Starlette(routes=[Route("/metrics", functools.partial(_metrics, service))])
    mount(service, app)
    return app
