"""Plan a checkpoint, and one with ten times the tensors.

    python benchmarks/planning.py

Both are NVFP4 mixtures of experts with the layers of Qwen3.5-397B-A17B; the larger also has about its number
of experts. Their shards are sparse files, of which only the headers and the scales that planning reads exist.
"""

import argparse
import json
import math
import struct
import tempfile
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

from timing import interleaved, print_machine, print_ratio, print_times

from trtllm_qwen35 import open_checkpoint
from trtllm_qwen35.checkpoint import layout
from trtllm_qwen35.checkpoint.config import parse_config
from trtllm_qwen35.checks import check_plan
from trtllm_qwen35.engines.selection import make_plan
from trtllm_qwen35.formats import ITEM_BYTES
from trtllm_qwen35.hosts.gpus import Gpu
from trtllm_qwen35.hosts.options.values import Backend, Options
from trtllm_qwen35.planning.target import Target

TARGET = Target(Backend.PYTORCH, Gpu("B200", 100, 180 << 30), Options(tp_size=4))
CONFIG = {
    "model_type": "qwen3_5_moe_text", "vocab_size": 248320, "hidden_size": 4096, "num_hidden_layers": 60,
    "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 256, "linear_num_key_heads": 16,
    "linear_num_value_heads": 64, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4, "max_position_embeddings": 262144, "rope_theta": 1e7,
    "num_experts_per_tok": 10, "moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024,
}  # fmt: skip


def entries(raw: dict) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    config = parse_config(raw, "")
    yield from ((name, "BF16", shape) for name, shape in layout.plain_tensors(config))
    yield "lm_head.weight", "BF16", (config.vocab_size, config.hidden_size)
    for index, kind in enumerate(config.layer_types):
        layer = f"model.layers.{index}"
        for name, *shape in layout.layer_linears(config, kind):
            yield f"{layer}.{name}.weight", "BF16", tuple(shape)
        for expert in range(config.num_experts):
            for part, rows, columns in layout.mlp_shapes(config, config.moe_intermediate_size):
                stem = f"{layer}.mlp.experts.{expert}.{part}"
                yield f"{stem}.weight", "U8", (rows, columns // 2)
                yield f"{stem}.weight_scale", "F8_E4M3", (rows, columns // 16)
                yield from ((f"{stem}.{leaf}", "F32", ()) for leaf in ("weight_scale_2", "input_scale"))


def write(folder: Path, experts: int, shards: int) -> int:
    folder.mkdir()
    raw = CONFIG | {"num_experts": experts}
    (folder / "config.json").write_text(json.dumps(raw))
    every = list(entries(raw))
    step = math.ceil(len(every) / shards)
    for shard in range(shards):
        # Scalars first, as safetensors orders them, so that they take few blocks of the disk.
        tensors, header, end = sorted(every[shard * step :][:step], key=lambda entry: bool(entry[2])), {}, 0
        for name, dtype, shape in tensors:
            start, end = end, end + ITEM_BYTES[dtype] * math.prod(shape)
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
        text = json.dumps(header).encode()
        with (folder / f"model-{shard:05}.safetensors").open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.write(struct.pack("<f", 1.0) * sum(not shape for *_, shape in tensors))
            file.truncate(8 + len(text) + end)
    return len(every)


def plan(folder: Path) -> None:
    check_plan(make_plan(open_checkpoint(folder), TARGET))


def peak_bytes(folder: Path) -> int:
    tracemalloc.start()
    plan(folder)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        counts = write(small, experts=52, shards=2), write(large, experts=532, shards=20)
        print(f"{counts[0]} and {counts[1]} tensors: {counts[1] / counts[0]:.2f} times")
        print_machine(1)
        results = interleaved({"small": lambda: plan(small), "large": lambda: plan(large)}, repeats)
        print_times(results)
        print_ratio(results, "large", "small", "at most 12")
        low, high = peak_bytes(small), peak_bytes(large)
        print(f"peak {low / 2**20:.0f} and {high / 2**20:.0f} MiB: {high / low:.2f}; target at most 12")


if __name__ == "__main__":
    main()
