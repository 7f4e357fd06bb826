"""CPU time for each streamed token: our chat route against the host's own, and long replies against short
ones.

    python -m benchmarks.api_overhead

It needs the host rig (docs/host-rig.md). No model runs: a stand-in for the worker hands the host's real
result objects one token at each turn of the event loop. Both applications are called in the same process,
without a socket, and each figure is the best of five runs. The host's route runs with no parser, which is its
fastest.
"""

import argparse
import asyncio
import itertools
import json
import time
from types import SimpleNamespace
from typing import Any

from benchmarks import api_overhead  # this module, by a name that the host's process can import
from benchmarks.timing import print_machine
from tests.host.conftest import SOURCES, HostProcess
from tests.host.scenarios import loaded, openai_server
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL

TEXT = "The capital of France is Paris, and that of Côte d'Ivoire is <b>Yamoussoukro</b>.\n"
SHORT, LONG, REPEATS = 400, 4000, 5
CASES = ((1, SHORT), (64, SHORT), (1, LONG))


def _response(token: int, step: int, is_last: bool) -> Any:
    from tensorrt_llm._torch.pyexecutor.llm_request import LlmResponse
    from tensorrt_llm.bindings.executor import FinishReason

    absent = ("cum_log_probs", "log_probs", "generation_logits", "context_logits", "context_phase_params")
    result = SimpleNamespace(
        **dict.fromkeys((*absent, "request_perf_metrics", "avg_decoded_tokens_per_iter")),
        output_token_ids=[[token]],
        finish_reasons=[FinishReason.LENGTH if is_last else FinishReason.NOT_FINISHED],
        sequence_index=0,
        decoding_iter=step,
        is_final=is_last,
    )
    return LlmResponse(request_id=0, result=result)


class Worker:
    """Takes the place of the `LLM`'s executor."""

    def __init__(self, tokens: list[int]) -> None:
        self._error_queue, self._feeders = asyncio.Queue[Exception](), set[asyncio.Task[None]]()
        self._responses = {
            length: [_response(token, step, step == length) for step, token in enumerate(own, 1)]
            for length in (SHORT, LONG)
            for own in [itertools.islice(itertools.cycle(tokens), length)]
        }

    def is_shutdown(self) -> bool:
        return False

    def shutdown(self) -> None:
        pass

    async def _feed(self, queue: Any, length: int) -> None:
        for response in self._responses[length]:
            queue.put(response)
            for _ in range(3):  # Each token is sent before the next comes, as from a real model.
                await asyncio.sleep(0)

    def generate_async(self, prompt: list[int], sampling_params: Any, streaming: bool, **_: Any) -> Any:
        from tensorrt_llm.executor.request import GenerationRequest
        from tensorrt_llm.executor.result import GenerationResult

        result = GenerationResult(GenerationRequest(prompt, sampling_params, streaming=streaming).set_id(1))
        self._feeders.add(asyncio.create_task(self._feed(result.aqueue, sampling_params.max_tokens)))
        return result


async def _stream(app: Any, length: int) -> None:
    body = {
        "model": "any",
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": length,
        "stream": True,
    }
    incoming: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    sent = []

    async def send(message: dict[str, Any]) -> None:
        sent.append(message.get("body", b""))

    scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "query_string": b""}
    await app(scope | {"headers": [(b"content-type", b"application/json")]}, incoming.get, send)
    assert len(sent) > 0.9 * length and b"[DONE]" in b"".join(sent[-2:]), sent[-3:]


async def _seconds(app: Any, streams: int, length: int) -> float:
    started = time.process_time()
    await asyncio.gather(*(_stream(app, length) for _ in range(streams)))
    return time.process_time() - started


def measure() -> dict[tuple[str, int, int], float]:
    from tensorrt_llm.serve.openai_server import OpenAIServer

    class HostsOwn(OpenAIServer):
        __init__ = OpenAIServer.__init__.__wrapped__

    async def best_times(apps: dict[str, Any]) -> dict[tuple[str, int, int], float]:
        times: dict[tuple[str, int, int], float] = {}
        for _, case, (name, app) in itertools.product(range(REPEATS), CASES, apps.items()):
            key = (name, *case)
            times[key] = min(times.get(key, float("inf")), await _seconds(app, *case))
        return times

    with loaded(EXAMPLE_MODEL, max_seq_len=4096) as engine:
        engine.llm._executor = Worker(engine.llm.tokenizer.encode(TEXT))
        apps = {"ours": openai_server(engine.llm).app, "host": openai_server(engine.llm, HostsOwn).app}
        return asyncio.run(best_times(apps))


def main() -> None:
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    print_machine(1)
    for package in sorted(SOURCES.glob("*/tensorrt_llm")):
        with HostProcess(package.parent) as host:
            times = host.call(api_overhead.measure)
        for streams in (1, 64):
            ours, theirs = (1e6 * times[name, streams, SHORT] / streams / SHORT for name in ("ours", "host"))
            print(
                f"{package.parent.name}, {streams} streams: {ours:.0f} µs a token, and the host's "
                f"{theirs:.0f}: "
                f"{ours / theirs:.2f}; target 1"
            )
        growth = times["ours", 1, LONG] / times["ours", 1, SHORT]
        print(f"{package.parent.name}, {LONG} tokens / {SHORT}: {growth:.1f}; target 11")


if __name__ == "__main__":
    main()
