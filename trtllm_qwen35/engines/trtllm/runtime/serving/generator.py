"""The API's `Generator` on the host's public `LLM.generate_async`."""

import asyncio
import contextlib
import inspect
import re
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensorrt_llm import SamplingParams
from tensorrt_llm.executor.utils import RequestError
from tensorrt_llm.serve.responses_utils import get_steady_clock_now_in_seconds

from .....api.errors import ApiError, DeadEnd, PromptTooLong, Unavailable
from .....api.generator import Generation, Generator, Output, Prompt, Rounding, Token
from .....checkpoint.files import first_line
from .....findings import logger
from .....formats import INT4
from .....layers.media import PREPARED, prepare_prompt
from .....layers.tower import tower_of
from .....planning.choice import Provider
from .....planning.plan import Plan
from .....sampling.settings import GREEDY
from ..llm_api import CONTEXT_LENGTH_IS, LOOP_DIED, OurModel
from ..sampling.front_end import attach
from .video import decode_videos

_NO_ROOM = re.compile(rf"{CONTEXT_LENGTH_IS} (\d+)")
_PROBE_SECONDS = 2


def _token(token: int, entry: Mapping[int, Any], top: int) -> Token:
    ranked = sorted(entry.items(), key=lambda item: item[1].rank)[:top]
    return Token(token, entry[token].logprob, [(rival, found.logprob) for rival, found in ranked])


def _new_tokens(output: Any, sent: int, top: int | None) -> Sequence[Token]:
    if top is None:
        return [Token(token) for token in output.token_ids[sent:]]
    return [_token(*pair, top) for pair in zip(output.token_ids[sent:], output.logprobs[sent:], strict=True)]


def _rounding(plan: Plan) -> Rounding:
    """The host's FP8 and NVFP4 kernels round their inputs to the weights' format. Humming's do not."""
    bits = (module.stored.bits for module in plan.modules_of(Provider.HOST) if module.stored is not INT4)
    return Rounding(min(bits, default=16), 8 if plan.fp8_kv_cache else 16, plan.target.switches.w4a4)


class HostGenerator(Generator):
    def __init__(self, server: Any, llm: Any, model: OurModel) -> None:
        self._server, self._llm, self._model = server, llm, model
        self._options, self.rounding = model.plan.target.options, _rounding(model.plan)
        self._set_context_length(llm.args.max_seq_len or model.plan.checkpoint.config.longest_context)
        reason = model.plan.why_no_images
        self.media_refusals = dict.fromkeys(("image", "video"), reason) if reason else {}
        self._takes_trace_headers = "trace_headers" in inspect.signature(llm.generate_async).parameters
        self._death: str | None = None
        self._has_asked_for_context = False
        self._probe: asyncio.Task[None] | None = None

    def _set_context_length(self, tokens: int) -> None:
        self.context_length = self.default_max_tokens = tokens
        self.longest_prompt = tokens - 1
        if not self._options.chunked_prefill:
            self.longest_prompt = min(self.longest_prompt, self._options.max_num_tokens)

    async def true_context_length(self) -> int:
        """Asks the worker once, since it lowers the context to what its KV cache holds and tells nobody."""
        if not self._has_asked_for_context and not self._known_failure():
            params = SamplingParams(max_tokens=1, end_id=0, detokenize=False)
            attach(params, GREEDY, self._model)
            params.logits_processor = [replace(params.logits_processor[0], asks_for_context=True)]
            try:
                await self._llm.generate_async([0], params).aresult()
            except RequestError as answer:
                if found := _NO_ROOM.search(str(answer)):
                    self._set_context_length(min(int(found[1]), self.context_length))
            self._has_asked_for_context = True
        return self.context_length

    def prepare_media(
        self, text: str, media: Mapping[str, list[Any]], encode: Callable[[str], list[int]]
    ) -> Prompt:
        settings = getattr(getattr(self._server, "multimodal_server_config", None), "media_io_kwargs", None)
        videos = decode_videos(media.get("video", []), (settings or {}).get("video", {}))
        config = tower_of(self._model.plan.checkpoint).config
        prepared = prepare_prompt(text, {**media, "video": videos}, config, encode)
        return Prompt(prepared.token_ids, {"prompt": text, "multi_modal_data": {PREPARED: [prepared]}})

    def _submit(self, generation: Generation, headers: Mapping[str, str]) -> Any:
        stops = generation.sampling.stop_tokens
        params = SamplingParams(
            max_tokens=generation.max_tokens,
            end_id=stops[0] if stops else 0,
            stop_token_ids=list(stops[1:]) or None,
            ignore_eos=not stops,
            include_stop_str_in_output=True,  # Without it the host drops a stop token that it has counted.
            detokenize=False,
        )
        attach(params, generation.sampling, self._model)
        traced = {name: headers[name] for name in ("traceparent", "tracestate") if name in headers}
        return self._llm.generate_async(
            dict(generation.prompt.media or {"prompt_token_ids": generation.prompt.token_ids}),
            params,
            streaming=True,
            cache_salt=generation.cache_salt,
            **({"trace_headers": traced} if traced and self._takes_trace_headers else {}),
        )

    def _explained(self, cause: Exception, generation: Generation) -> ApiError:
        if found := _NO_ROOM.search(str(cause)):
            self._set_context_length(int(found[1]))
            length = len(generation.prompt.token_ids)
            return PromptTooLong("prompt", length, self.longest_prompt, self.context_length)
        if LOOP_DIED in str(cause):
            self._death = first_line(cause)
            return Unavailable(self._death)
        logger.error("the engine failed a request", exc_info=cause)
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._probe_loop())
        return ApiError(f"the engine failed: {first_line(cause)}")

    async def _probe_loop(self) -> None:
        """Sends a one-token request to find out whether the host's loop is still alive.

        A failed step gives its requests their errors and only then ends the loop, so only the next request
        can tell.
        """
        generation = Generation(Prompt([0]), GREEDY, max_tokens=1)
        try:
            await self._submit(generation, {}).aresult()
        except Exception as cause:
            self._explained(cause, generation)

    async def generate(self, generation: Generation, http_request: Any) -> AsyncGenerator[Output, None]:
        if death := self._known_failure():
            raise Unavailable(death)
        result, sent = None, 0
        try:
            result = self._submit(generation, http_request.headers)
            async for _ in result:
                (output,) = result.outputs
                if output.finish_reason == "cancelled":
                    raise DeadEnd  # Our sampler has ended it.
                if not sent:
                    http_request.state.server_first_token_time = get_steady_clock_now_in_seconds()
                if result.finished:
                    await self._server._extract_metrics(result, http_request)
                tokens, sent = _new_tokens(output, sent, generation.sampling.logprobs), len(output.token_ids)
                yield Output(tokens, result.decoding_iter, getattr(result, "cached_tokens", 0))
        except ApiError:
            raise
        except Exception as cause:
            result = None
            raise self._explained(cause, generation) from cause
        finally:
            if result is not None and not result.finished:
                result.abort()

    def _known_failure(self) -> str | None:
        executor = self._llm._executor
        if executor is None or executor.is_shutdown() or not executor._error_queue.empty():
            return "the engine's worker has stopped; the server's log has the cause"
        return self._death

    async def failure(self) -> str | None:
        if self._probe:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(asyncio.shield(self._probe), _PROBE_SECONDS)
        return self._known_failure()

    def metrics(self) -> bytes:
        """The host has Prometheus metrics only with `return_perf_metrics`."""
        if not self._llm.args.return_perf_metrics:
            return b""
        from prometheus_client import CollectorRegistry, generate_latest, multiprocess

        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)
        return generate_latest(registry)
