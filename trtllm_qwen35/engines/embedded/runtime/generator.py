"""The API's `Generator` on the embedded engine. It serves one reply at a time, in the order of arrival."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from ....api.errors import ApiError, client_message
from ....api.generator import Generation, Generator, Output, Prompt
from ....findings import Qwen35Error, log
from ....sampling.vocabulary import VocabularySource
from .conversation import Conversation
from .generation import generate
from .vision import ImageReader

DEFAULT_MAX_TOKENS = 1024


class _Aborted(Exception):
    pass


def _explained(cause: BaseException) -> BaseException:
    if isinstance(cause, Qwen35Error):
        log(cause.findings)
        return ApiError(client_message(cause))
    if isinstance(cause, torch.OutOfMemoryError):
        return ApiError("the GPU's memory ran out; send a shorter prompt")
    return cause


class EmbeddedGenerator(Generator):
    def __init__(
        self,
        model: Any,
        vocabulary: VocabularySource,
        context_length: int,
        images: ImageReader | str,
        conversation: Conversation | None,
    ) -> None:
        """`images` is a reader, or the reason why there is none."""
        self._model, self._vocabulary, self._images = model, vocabulary, images
        self.context_length, self.longest_prompt = context_length, context_length - 1
        self.default_max_tokens = DEFAULT_MAX_TOKENS
        self.media_refusals = {"video": "the embedded engine takes no video"}
        if isinstance(images, str):
            self.media_refusals = dict.fromkeys(("image", "video"), f"it takes text only, because {images}")
        self._conversation = conversation
        self._thread = ThreadPoolExecutor(1)

    def prepare_media(
        self, text: str, media: Mapping[str, list[Any]], encode: Callable[[str], list[int]]
    ) -> Prompt:
        assert isinstance(self._images, ImageReader)
        return self._images.prompt(text, media["image"], encode)

    def _run(
        self, generation: Generation, send: Callable[[Output], object], aborted: threading.Event
    ) -> None:
        """An abort takes effect at the next layer, so that a long prompt does not hold up the others."""

        def stop_if_aborted(*_: Any) -> None:
            if aborted.is_set():
                raise _Aborted

        with contextlib.suppress(_Aborted), contextlib.ExitStack() as hooks:
            for layer in self._model.model.layers:
                hooks.enter_context(layer.register_forward_pre_hook(stop_if_aborted))
            for output in generate(self._model, generation, self._vocabulary, self._conversation):
                stop_if_aborted()
                send(output)

    async def generate(self, generation: Generation, http_request: Any) -> AsyncGenerator[Output, None]:
        loop, aborted = asyncio.get_running_loop(), threading.Event()
        outputs: asyncio.Queue[Output | None] = asyncio.Queue()
        put = outputs.put_nowait
        running = loop.run_in_executor(
            self._thread, self._run, generation, lambda new: loop.call_soon_threadsafe(put, new), aborted
        )
        running.add_done_callback(lambda _: put(None))
        try:
            while output := await outputs.get():
                yield output
            if cause := running.exception():
                raise _explained(cause)
        finally:
            aborted.set()
            running.cancel()
