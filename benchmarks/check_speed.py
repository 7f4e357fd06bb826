"""Time `trtllm-qwen35 check` on a checkpoint, against a bare `json.loads` of its headers, one at a time.

    python benchmarks/check_speed.py CKPT [check flags]

Each is a whole process, as a user would wait for it, and they take turns.
"""

import os
import statistics
import subprocess
import sys
import time

REPEATS = 7
BARE = """
import glob, json, sys
for name in glob.glob(sys.argv[1] + "/*.safetensors"):
    with open(name, "rb") as file:
        json.loads(file.read(int.from_bytes(file.read(8), "little")))
"""


def run(command: list[str]) -> tuple[float, float]:
    """Seconds, and peak resident MiB."""
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{' '.join(command[:5])} failed: time a check that passes")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main() -> None:
    commands = {
        "check": [sys.executable, "-m", "trtllm_qwen35", "check", *sys.argv[1:]],
        "json.loads": [sys.executable, "-c", BARE, sys.argv[1]],
    }
    rounds = [{name: run(command) for name, command in commands.items()} for _ in range(REPEATS)]
    seconds = {name: statistics.median(done[name][0] for done in rounds) for name in commands}
    for name in commands:
        print(f"{name:<11}{seconds[name]:6.2f} s {max(done[name][1] for done in rounds):6.0f} MiB")
    print(f"ratio      {seconds['check'] / seconds['json.loads']:6.2f}")


if __name__ == "__main__":
    main()
