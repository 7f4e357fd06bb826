"""python -m benchmarks.decode_speed TREE: a decode step with packed weights, against dequantized ones.

The models have the shapes and formats of NVIDIA's 27B and 35B-A3B exports, and random values. They run in
the host's model and CUDA graphs, under the rig on this machine's GPU.

A decode step is the best replay of the graph at batch 1, 4 and 16; prefill is 8 prompts of 256 tokens. The
host's compiled kernels are stand-ins fused by torch.compile on both sides. The dequantized experts use
torch's grouped gemm_spec, which needs SM90 or SM100. The targets are 1.8 times the dequantized speed and 65%
of the card's measured copy bandwidth at batch 1, prefill at 0.8 times, and a load that peaks within 2 GiB of
the stored size.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks import decode_speed  # this module, by a name that the host's process can import
from benchmarks.synthetic import MODELS, write_model
from tests.host.rig.process import HostProcess, RemoteError
from tests.host.scenarios import NO_HUMMING, serving
from trtllm_qwen35.checkpoint.layout import EMBEDDING
from trtllm_qwen35.planning.footprint import text_model_bytes
from trtllm_qwen35.planning.modules import ParallelStyle

BATCHES = (1, 4, 16)
PROMPTS, PROMPT_TOKENS = 8, 256
GIB = 1 << 30


@dataclass(frozen=True)
class Measurement:
    weights: int
    load_peak: int
    bytes_read: int
    """By a step of one token."""
    step_seconds: dict[int, float]
    prefill_seconds: float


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


def _bytes_read(plan: Any) -> int:
    sizes, config = text_model_bytes(plan), plan.checkpoint.config
    for module in plan.modules:
        if module.style is ParallelStyle.EXPERTS:
            sizes[module.name] = sizes[module.name] * config.num_experts_per_tok // config.num_experts
    return sum(sizes.values()) - sizes[EMBEDDING]


def _generate(llm: Any, prompts: int, length: int, new_tokens: int) -> None:
    from tensorrt_llm import SamplingParams

    params = SamplingParams(max_tokens=new_tokens, end_id=-1, detokenize=False)
    llm.generate(torch.randint(256, (prompts, length)).tolist(), params, use_tqdm=False)


def _step_seconds(llm: Any, batch: int, repeats: int) -> float:
    """Replays the graph as a real batch has left it, with different tokens and so different experts."""
    _generate(llm, batch, length=8, new_tokens=24)
    graphs = llm._executor.engine.model_engine.cuda_graph_runner.graphs
    (graph,) = (graph for key, graph in graphs.items() if key[0] == batch)
    return best_seconds(graph.replay, repeats)


def measure(folder: Path, switches: dict[str, str], prompt_tokens: int, repeats: int) -> Measurement:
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
        "skip_tokenizer_init": True,
        "max_batch_size": max(BATCHES),
        "max_num_tokens": max(PROMPTS * prompt_tokens, 8 * max(BATCHES)),
        "max_seq_len": prompt_tokens + 32,
        "cuda_graph_config": {"batch_sizes": list(BATCHES)},
    }
    with restoring([ModelLoader]):
        wrap(ModelLoader, "load", load)
        with serving(folder, switches, {"round_activations": True}, **options) as llm:
            model = llm._executor.engine.model_engine.model
            return Measurement(
                weights=sum(parameter.nbytes for parameter in model.parameters()),
                load_peak=peaks[0],
                bytes_read=_bytes_read(model.plan),
                step_seconds={batch: _step_seconds(llm, batch, repeats) for batch in BATCHES},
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


def report(packed: Measurement, plain: Measurement | None, bandwidth: float, stored: int) -> list[str]:
    rows = [
        _row("weights, GiB", packed.weights / GIB),
        _row(
            "peak of the load beyond the stored size, GiB", (packed.load_peak - stored) / GIB, 2, at_most=True
        ),
        *(
            _row(f"batch {batch}, tokens/s", batch / seconds)
            for batch, seconds in packed.step_seconds.items()
        ),
        _row(
            "batch 1, share of the copy bandwidth",
            packed.bytes_read / packed.step_seconds[1] / bandwidth,
            0.65,
        ),
    ]
    if plain is not None:
        for batch, seconds in plain.step_seconds.items():
            speedup = seconds / packed.step_seconds[batch]
            rows.append(
                _row(f"batch {batch}, times the dequantized speed", speedup, 1.8 if batch == 1 else None)
            )
        rows.append(
            _row("prefill, times the dequantized speed", plain.prefill_seconds / packed.prefill_seconds, 0.8)
        )
    return rows


def compare(tree: Path, folder: Path, env: dict[str, int], prompt_tokens: int, repeats: int) -> list[str]:
    """Each side has a process of its own, so that it finds the GPU empty."""
    stored = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    with HostProcess(tree, env=env, timeout=3600) as host:
        packed = host.call(decode_speed.measure, folder, {}, prompt_tokens, repeats)
        bandwidth = host.call(decode_speed.copy_bandwidth, min(stored, GIB))
    with HostProcess(tree, env=env, timeout=3600) as host:
        try:
            plain = host.call(decode_speed.measure, folder, NO_HUMMING, prompt_tokens, repeats)
        except RemoteError as error:
            failure = f"  dequantized, it did not run; fewer --layers may fit: {error.message}"
            return [*report(packed, None, bandwidth, stored), failure]
    return report(packed, plain, bandwidth, stored)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path, help="the folder that holds the tensorrt_llm package's source")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--layers", type=int, help="a multiple of 4, for a GPU that can't hold the whole model"
    )
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    changes = {"num_hidden_layers": args.layers} if args.layers else {}
    for model in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_model(model, Path(scratch, model), **changes)
            rows = compare(args.tree, folder, {"HOST_RIG_ON_GPU": 1}, PROMPT_TOKENS, repeats=30)
        print(f"{model} on {torch.cuda.get_device_name()}", *rows, sep="\n", flush=True)


if __name__ == "__main__":
    main()
