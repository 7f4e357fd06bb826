"""One model behind the API: it runs jobs on the engine, and ends them when the engine or the server stops."""

import asyncio
import contextlib
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from typing import Any

from ..checkpoint.generation_config import GenerationConfig
from ..findings import logger, refusal
from ..sampling.vocabulary import Vocabulary
from .errors import ApiError, Unavailable
from .generator import Generator
from .metrics import Metrics
from .prompts import Job, PromptBuilder
from .reply import Delta, Reply
from .response_store import ResponseStore

SHUTDOWN_VARIABLE = "TRTLLM_QWEN35_SHUTDOWN_SECONDS"
_WATCH_SECONDS = 1.0


def _shutdown_seconds() -> int:
    """The default is short enough for a stream to get its last event before Docker kills the server."""
    value = os.environ.get(SHUTDOWN_VARIABLE, "").strip() or "5"
    if not value.isdecimal():
        raise refusal("option-invalid", f"{SHUTDOWN_VARIABLE} is {value!r}", "set it to a whole number")
    return int(value)


def unexpected(cause: Exception) -> ApiError:
    logger.error("a request failed", exc_info=cause)
    return ApiError(f"the server failed with {type(cause).__name__}; its log has the details")


Sink = Callable[[Delta], Awaitable[None]]


class Run:
    """The tasks that generate a job's replies."""

    def __init__(self, replies: Iterable[Coroutine[Any, Any, None]]) -> None:
        self._tasks = [asyncio.create_task(reply) for reply in replies]
        self._error: Exception | None = None

    def abort(self, error: Exception | None = None) -> None:
        self._error = self._error or error
        for task in self._tasks:
            task.cancel()

    async def finished(self) -> None:
        """Raises the first reply's error, or the one that the run was aborted with."""
        try:
            await asyncio.gather(*self._tasks)
        except asyncio.CancelledError:
            if self._error is None:
                raise
            raise self._error from None


class Service:
    def __init__(
        self,
        name: str,
        generator: Generator,
        vocabulary: Vocabulary,
        defaults: GenerationConfig,
        template: str | None,
    ) -> None:
        self.name, self.generator, self.vocabulary = name, generator, vocabulary
        self.prompts = PromptBuilder(generator, vocabulary, defaults, template)
        self.metrics, self.responses = Metrics(), ResponseStore()
        self.shutdown_seconds, self._is_stopping = _shutdown_seconds(), False
        self._runs: set[Run] = set()
        self._watcher: asyncio.Task[None] | None = None

    async def _generate(self, job: Job, index: int, sink: Sink, http_request: Any) -> None:
        generation, reply = job.generations[index], Reply(job, index, self.vocabulary)
        submitted, started = time.monotonic(), False
        self.metrics.arrived()
        try:
            async with contextlib.aclosing(self.generator.generate(generation, http_request)) as outputs:
                async for output in outputs:
                    if not started:
                        seconds = time.monotonic() - submitted
                        self.metrics.started(len(generation.prompt.token_ids), output.cached_tokens, seconds)
                        started = True
                    steps, delta = output.steps - reply.steps, reply.add(output)
                    self.metrics.produced(len(delta.tokens), steps)
                    await sink(delta)
                    if delta.ending:
                        return
            await sink(reply.end())
        except ApiError:
            raise
        except Exception as cause:
            raise unexpected(cause) from cause
        finally:
            self.metrics.ended(started)

    @contextlib.contextmanager
    def running(self, job: Job, sink: Sink, http_request: Any) -> Iterator[Run]:
        """Each step's delta goes to `sink`. Leaving the block aborts the replies that have not ended."""
        if self._is_stopping:
            raise Unavailable("the server is shutting down")
        run = Run(self._generate(job, index, sink, http_request) for index in range(len(job.generations)))
        self._runs.add(run)
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch_engine())
        try:
            yield run
        finally:
            self._runs.remove(run)
            run.abort()

    def _fail_all(self, message: str) -> None:
        for run in self._runs:
            run.abort(Unavailable(message))

    async def _watch_engine(self) -> None:
        """A worker that has died answers nothing, so its requests would wait for ever."""
        while self._runs:
            await asyncio.sleep(_WATCH_SECONDS)
            if failure := await self.generator.failure():
                self._fail_all(failure)

    async def failure(self) -> str | None:
        return "the server is shutting down" if self._is_stopping else await self.generator.failure()

    def begin_shutdown(self) -> None:
        self._is_stopping = True
        message = "the server shut down before the reply was finished"
        asyncio.get_running_loop().call_later(self.shutdown_seconds, self._fail_all, message)
