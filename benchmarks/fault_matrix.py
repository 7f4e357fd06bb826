"""What `smoke --url` makes of honest servers and of planted faults, in BF16, FP8 and NVFP4.

    python -m benchmarks.fault_matrix [BASE]

BASE is a trained, dense Qwen3.5 of four layers or more in BF16; by default the example model, decoded.
Run it in a checkout after `make setup`. Targets: 90% of the faults caught, and no false alarm.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import torch

from tests.smoke.servers import FAULTS, Server, Setup
from tests.smoke.trained import decoded_example, exported
from trtllm_qwen35.commands.smoke.report import SmokeReport

HONEST = {
    "BF16": Setup(),
    "FP32, eager attention": Setup("float32", attention="eager"),
    "FP16, batches of 4": Setup("float16", batch=4),
    "BF16, batches of 5, eager, recurrent prefill": Setup(batch=5, attention="eager", recurrent_prefill=True),
    "BF16, weight-only, FP8 KV cache": Setup(rounds_activations=False, fp8_kv_cache=True),
    "BF16, weight-only, no log-probabilities": Setup(rounds_activations=False, logprobs=False),
}


def describe(report: SmokeReport) -> str:
    """The limit is that of the finest arithmetic that explains the errors. Only the coarsest can fail."""
    ratios = [
        one.logprob_error / one.smallest_fault
        for one in report.agreements
        if one.logprob_error and one.smallest_fault
    ]
    error = f"{max(ratios):7.2f} of the limit" if ratios else "by greedy tokens"
    cause = "".join(finding.message for finding in report.findings if finding.code == "likely-cause")
    return f"{report.verdict:7} {error:20} {cause}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("base", nargs="?", type=Path)
    base = parser.parse_args().base
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)  # the models are small
    passed, caught = [], []
    with tempfile.TemporaryDirectory() as scratch:
        base = base or decoded_example(Path(scratch, "bf16"))
        folders = {"bf16": base} | {
            name: exported(base, name, Path(scratch, name)) for name in ("fp8", "nvfp4")
        }
        for name, folder in folders.items():
            for label, setup in HONEST.items():
                report = Server(folder, setup).smoke()
                passed.append(report.ok)
                print(f"{name:6} honest: {label:45} {describe(report)}", flush=True)
            for label, fault in FAULTS.items():
                report = Server(folder, fault=fault).smoke()
                caught.append(not report.ok and not report.inconclusive)
                print(f"{name:6} fault:  {label:45} {describe(report)}", flush=True)
    print(
        f"{sum(caught)} of {len(caught)} faults caught; "
        f"{passed.count(False)} false alarms in {len(passed)} honest servers"
    )


if __name__ == "__main__":
    main()
