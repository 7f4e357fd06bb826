"""A decode step's time, fused against unfused, plain and with MTP, and packed against dequantized.

    python -m benchmarks.decode_speed TREE

The models have the shapes and formats of NVIDIA's 27B and 35B-A3B exports, and random values. They run in the
host's model and CUDA graphs, under the rig on this machine's GPU. A step is the best replay of its graph at
batch 1, 4 and 16; prefill is 8 prompts of 256 tokens. The host's compiled kernels are stand-ins fused by
torch.compile on every side. The dequantized experts use torch's grouped product, which needs SM90 or SM100.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks import decode_speed  # this module, by a name that the host's process can import
from benchmarks.decode_launches import DRAFTS, UNFUSED, step_bytes
from benchmarks.synthetic import MODELS, write_with_mtp
from tests.host.rig.process import HostProcess, RemoteError
from tests.host.scenarios import NO_HUMMING
from tests.host.speculation.probes import mtp, speculating

BATCHES = (1, 4, 16)
PROMPTS, PROMPT_TOKENS = 8, 256
GIB = 1 << 30
BANDWIDTH_TARGETS = {"27B": 0.7, "35B-A3B": 0.45}


@dataclass(frozen=True)
class Measurement:
    weights: int
    load_peak: int
    bytes_read: float
    """By a step of one token."""
    step_seconds: dict[int, float]
    prefill_seconds: float
    kernel_seconds: list[tuple[str, float]]
    """Of a step at batch 1, the slowest kernels first."""


def best_seconds(work: Callable[[], object], repeats: int) -> float:
    best = math.inf
    for _ in range(repeats + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        best = min(best, time.perf_counter() - start)
    return best


def copy_bandwidth(nbytes: int) -> float:
    """Bytes read and written in a second."""
    source, destination = torch.zeros(2, nbytes, dtype=torch.uint8, device="cuda")
    return 2 * nbytes / best_seconds(lambda: destination.copy_(source), repeats=10)


def _generate(llm: Any, prompts: int, length: int, new_tokens: int) -> None:
    from tensorrt_llm import SamplingParams

    params = SamplingParams(max_tokens=new_tokens, end_id=-1, detokenize=False)
    llm.generate(torch.randint(256, (prompts, length)).tolist(), params, use_tqdm=False)


def _graph(llm: Any, batch: int) -> Any:
    """As a real batch has left it, with different tokens and so different experts."""
    _generate(llm, batch, length=8, new_tokens=16)
    graphs = llm._executor.engine.model_engine.cuda_graph_runner.graphs
    return [graph for key, graph in graphs.items() if key[0] == batch][-1]


def _kernel_seconds(graph: Any) -> list[tuple[str, float]]:
    with torch.profiler.profile() as profile:
        graph.replay()
        torch.cuda.synchronize()
    events = sorted(profile.key_averages(), key=lambda event: -event.self_device_time_total)
    return [
        (f"{event.count} x {event.key[:44]}", event.self_device_time_total / 1e6) for event in events[:12]
    ]


def measure(
    folder: Path, switches: dict[str, str], drafts: int, prompt_tokens: int, repeats: int
) -> Measurement:
    """In the host's process."""
    from tensorrt_llm._torch.pyexecutor.model_loader import ModelLoader

    from trtllm_qwen35.hosts.patching import restoring, wrap

    peaks = []

    def load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loaded = original(*args, **kwargs)
        peaks.append(torch.cuda.memory_stats()["allocated_bytes.all.peak"])
        return loaded

    options = {
        "dtype": "auto",
        "rig": {"round_activations": True},
        "kv_cache_config": {"enable_block_reuse": False},
        "skip_tokenizer_init": True,
        "max_batch_size": max(BATCHES),
        "max_num_tokens": max(PROMPTS * prompt_tokens, 8 * max(BATCHES)),
        "max_seq_len": prompt_tokens + 32,
        "cuda_graph_config": {"batch_sizes": list(BATCHES)},
    }
    with restoring([ModelLoader]):
        wrap(ModelLoader, "load", load)
        with speculating(folder, mtp(drafts) if drafts else None, env=switches, **options) as llm:
            model = llm._executor.engine.model_engine.model
            return Measurement(
                weights=sum(parameter.nbytes for parameter in model.parameters()),
                load_peak=peaks[0],
                bytes_read=sum(step_bytes(model.plan, 0, True).values()),
                step_seconds={batch: best_seconds(_graph(llm, batch).replay, repeats) for batch in BATCHES},
                kernel_seconds=_kernel_seconds(_graph(llm, 1)),
                prefill_seconds=best_seconds(
                    lambda: _generate(llm, PROMPTS, prompt_tokens, 1), repeats // 10
                ),
            )


def _row(name: str, value: float, target: float | None = None, at_most: bool = False) -> str:
    row = f"  {name:<52}{value:10.2f}"
    if target is None:
        return row
    met = value <= target if at_most else value >= target
    return f"{row}   target {'at most' if at_most else 'at least'} {target}: {'met' if met else 'MISSED'}"


def _speedups(name: str, fast: Measurement, slow: Measurement, target: float | None = None) -> Iterator[str]:
    for batch, seconds in slow.step_seconds.items():
        yield _row(
            f"batch {batch}, times the {name} speed",
            seconds / fast.step_seconds[batch],
            target if batch == 1 else None,
        )


def compare(tree: Path, folder: Path, env: dict[str, int], prompt_tokens: int, repeats: int) -> Iterator[str]:
    """Each side has a process of its own, so that it finds the GPU empty."""

    def measured(switches: dict[str, str], drafts: int = 0) -> Measurement:
        with HostProcess(tree, env=env, timeout=3600) as host:
            return host.call(decode_speed.measure, folder, switches, drafts, prompt_tokens, repeats)

    stored = sum(file.stat().st_size for file in folder.glob("model*.safetensors"))
    with HostProcess(tree, env=env) as host:
        bandwidth = host.call(decode_speed.copy_bandwidth, min(stored, GIB))
    plain, drafting = measured({}), measured({}, DRAFTS)
    yield _row("weights, GiB", plain.weights / GIB)
    yield _row(
        "peak of the load beyond the stored size, GiB", (plain.load_peak - stored) / GIB, 2, at_most=True
    )
    share = plain.bytes_read / plain.step_seconds[1] / bandwidth
    yield _row("batch 1, share of the copy bandwidth", share, BANDWIDTH_TARGETS.get(folder.name))
    yield _row(
        "batch 1, an MTP step in plain steps",
        drafting.step_seconds[1] / plain.step_seconds[1],
        1.35,
        at_most=True,
    )
    for title, fused, drafts in (("plain", plain, 0), (f"{DRAFTS} MTP drafts", drafting, DRAFTS)):
        yield title
        yield from (
            _row(f"batch {batch}, ms a step", 1000 * seconds) for batch, seconds in fused.step_seconds.items()
        )
        yield from _speedups("unfused", fused, measured(UNFUSED, drafts))
        yield from (_row(f"ms in {name}", 1000 * seconds) for name, seconds in fused.kernel_seconds)
    try:
        dequantized = measured(NO_HUMMING)
    except RemoteError as error:
        yield f"dequantized, it did not run; fewer --layers may fit: {error.message}"
        return
    yield from ("against dequantized weights", *_speedups("dequantized", plain, dequantized, 1.8))
    yield _row(
        "prefill, times the dequantized speed", dequantized.prefill_seconds / plain.prefill_seconds, 0.8
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path, help="the folder that holds the tensorrt_llm package's source")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(BANDWIDTH_TARGETS))
    parser.add_argument(
        "--layers", type=int, help="a multiple of 4, for a GPU that can't hold the whole model"
    )
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    changes = {"num_hidden_layers": args.layers} if args.layers else {}
    for model in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_with_mtp(model, Path(scratch, model), **changes)
            rows = list(compare(args.tree, folder, {"HOST_RIG_ON_GPU": 1}, PROMPT_TOKENS, repeats=30))
        print(f"{model} on {torch.cuda.get_device_name()}", *rows, sep="\n", flush=True)


if __name__ == "__main__":
    main()
