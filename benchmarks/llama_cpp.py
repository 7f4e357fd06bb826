"""A 2B-sized 4-bit model on llama.cpp: conversion against `cp -r`, and serving against llama-bench.

The embedded engine serves the same checkpoint for comparison. llama.cpp's programs must be on the PATH.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
from convert_speed import COPY, run
from synthetic import write_model, write_tokenizer
from timing import Times, print_machine, print_ratio, print_times

from trtllm_qwen35.checkpoint.cache import cache_folder
from trtllm_qwen35.commands.selftest.server_process import running

CONVERT = "convert --to gguf"


def conversion(source: Path, out: Path, repeats: int) -> None:
    results, peak = {COPY: Times(), CONVERT: Times()}, 0
    run(COPY, source, out, Times())  # warms the page cache
    for _ in range(repeats):
        run(COPY, source, out, results[COPY])
        peak = max(peak, run(CONVERT, source, out, results[CONVERT], "model.gguf"))
    print_times(results)
    print_ratio(results, CONVERT, COPY, "at most 3")
    print(f"{peak / 2**20:.0f} MiB of anonymous memory at most; target under 2048")


def served_speed(url: str, tokens: int) -> float:
    """Tokens a second as a client sees them, without the time to the first."""
    seconds = []
    for count in (1, tokens + 1):
        body = {"prompt": "a", "max_tokens": count, "temperature": 0, "ignore_eos": True}
        start = time.perf_counter()
        answer = httpx.post(f"{url}/v1/completions", json=body, timeout=3600, trust_env=False)
        seconds.append(time.perf_counter() - start)
        assert answer.json()["usage"]["completion_tokens"] == count, answer.text
    return tokens / (seconds[1] - seconds[0])


def bench_speed(file: Path, tokens: int) -> float:
    command = ["llama-bench", "-m", str(file), "-p", "0", "-n", str(tokens), "-r", "1", "-o", "json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["avg_ts"]


def decoding(source: Path, tokens: int, repeats: int) -> None:
    serve = [sys.executable, "-m", "trtllm_qwen35", "serve", str(source), "--backend"]
    with running([*serve, "llama.cpp"], 900) as server:
        (file,) = cache_folder("gguf").rglob("*.gguf")
        served_speed(server.url, 2)
        rounds = [(served_speed(server.url, tokens), bench_speed(file, tokens)) for _ in range(repeats)]
    with running([*serve, "transformers"], 900) as server:
        served_speed(server.url, 2)
        embedded = max(served_speed(server.url, tokens // 2) for _ in range(2))
    ours, bench = map(max, zip(*rounds, strict=True))
    stored = sum(shard.stat().st_size for shard in source.glob("*.safetensors"))
    print(f"GGUF / checkpoint: {file.stat().st_size / stored:.3f}; target at most 1.15")
    print(f"tokens a second at best: served {ours:.2f}, llama-bench {bench:.2f}, embedded {embedded:.2f}")
    print(f"served / llama-bench: {ours / bench:.3f}; target at least 0.95")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--format", choices=("int4", "nvfp4", "mixed"), default="int4")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--conversion-only", action="store_true")
    arguments = parser.parse_args()
    print_machine(threads=len(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        source = write_model("2B", Path(scratch, "model"), arguments.format)
        write_tokenizer(source)
        conversion(source, Path(scratch, "out"), arguments.repeats)
        if not arguments.conversion_only:
            decoding(source, arguments.tokens, arguments.repeats)


if __name__ == "__main__":
    main()
