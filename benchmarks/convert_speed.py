"""Time `convert` against `cp -r` of the same folder, and measure its anonymous memory in every mode.

Both are whole child processes, run in turn with the order swapped each round, so that they meet the
same load and the same page cache. Dirty pages are flushed before each run, outside the timing.
"""

import argparse
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import Times, print_machine, print_ratio, print_times

COPY, LOSSLESS = "cp -r", "convert"
MODES = ("--to fp16", "--to bf16", "--trtllm 1.3.0rc22 --gpu h100", "--text-only")


def anonymous_bytes(pid: int) -> int:
    return 1024 * int((Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2] or "0").split()[0])


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(case: str, source: Path, out: Path, times: Times, name: str = "") -> int:
    """Returns the peak of anonymous memory, sampled every 10 ms. `name` is a file to write in `out`."""
    program = [sys.executable, "-m", "trtllm_qwen35"] * (case != COPY)
    os.sync()
    with tempfile.TemporaryFile("w+") as log:
        peak, cpu, start = 0, children_seconds(), time.perf_counter()
        child = subprocess.Popen([*program, *case.split(), source, out / name], stdout=log, stderr=log)
        while child.poll() is None:
            peak = max(peak, anonymous_bytes(child.pid))
            time.sleep(0.01)
        times.wall.append(time.perf_counter() - start)
        times.cpu.append(children_seconds() - cpu)
        if child.returncode:
            log.seek(0)
            sys.exit(f"{case} failed:\n{log.read()[-2000:]}")
    shutil.rmtree(out)
    print(f"  {case}: {times.wall[-1]:.1f} s, CPU {times.cpu[-1]:.1f} s, {peak / 2**20:.0f} MiB", flush=True)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path, help="a large one, such as Qwen3.5-9B in NVFP4")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--scratch", type=Path, help="where to write; needs room for the BF16 model")
    parser.add_argument("--lossless-only", action="store_true", help="leave out the other modes")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be 1 or more")
    source = arguments.checkpoint.resolve()
    cases = [case for i in range(arguments.repeats) for case in (COPY, LOSSLESS)[:: -1 if i % 2 else 1]]
    cases += [] if arguments.lossless_only else [f"{LOSSLESS} {mode}" for mode in MODES]
    results, peaks = {case: Times() for case in cases}, dict.fromkeys(cases, 0)
    print_machine(threads=len(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        out = Path(scratch, "out")
        run(COPY, source, out, Times())  # warms the page cache
        for case in cases:
            peaks[case] = max(peaks[case], run(case, source, out, results[case]))
    print_times(results)
    print_ratio(results, LOSSLESS, COPY, "at most 1.5")
    rounds = [ours / theirs for ours, theirs in zip(results[LOSSLESS].wall, results[COPY].wall, strict=True)]
    print(f"by round: {' '.join(f'{ratio:.2f}' for ratio in rounds)}; median {statistics.median(rounds):.2f}")
    for case, peak in peaks.items():
        if case != COPY:
            print(f"{case}: {peak / 2**20:.0f} MiB of anonymous memory at most; target under 2048")


if __name__ == "__main__":
    main()
