"""Merge a rank-16 adapter on every projection into a 9B-sized BF16 model, against `cp -r` of that model.

It needs 36 GB of disk.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import torch
from convert_speed import COPY, run
from safetensors.torch import save_file
from synthetic import write_model
from timing import Times, print_machine, print_ratio, print_times

from trtllm_qwen35 import open_checkpoint

RANK = 16


def write_adapter(base: Path, folder: Path) -> Path:
    tensors = {}
    for name, linear in open_checkpoint(base).tensors.linears.items():
        if name != "lm_head":
            tensors[f"base_model.model.{name}.lora_A.weight"] = 0.02 * torch.randn(RANK, linear.columns)
            tensors[f"base_model.model.{name}.lora_B.weight"] = 0.02 * torch.randn(linear.rows, RANK)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": 32})
    )
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    print_machine(threads=len(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory() as scratch:
        base, out = write_model("9B", Path(scratch, "base"), "bf16"), Path(scratch, "out")
        adapter = write_adapter(base, Path(scratch, "adapter"))
        results, peak = {COPY: Times(), "merge": Times()}, 0
        for _ in range(repeats):
            run(COPY, base, out, results[COPY])
            peak = max(peak, run(f"convert --base {base}", adapter, out, results["merge"]))
    print_times(results)
    print_ratio(results, "merge", COPY, "at most 2")
    print(f"{peak / 2**20:.0f} MiB of anonymous memory at most; target under 2048")


if __name__ == "__main__":
    main()
