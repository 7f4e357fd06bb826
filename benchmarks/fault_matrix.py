"""What `smoke --url` makes of honest servers and of planted faults, in BF16, FP8 and NVFP4.

    python -m benchmarks.fault_matrix [BASE...] [--formats nvfp4]

A BASE is a trained, dense Qwen3.5 of four layers or more in BF16; by default the example model, decoded.
A fine-tune of each is tested too. Run it in a checkout after `make setup`.
Targets: no fault of 0.1 nats passes, and no honest server fails.
"""

import argparse
import itertools
import logging
import math
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch

from tests.smoke.servers import FAULTS, LAYER_FAULTS, Server, Setup
from tests.smoke.trained import TUNING_TEXT, decoded_example, exported, fine_tuned
from trtllm_qwen35.commands.smoke.report import SmokeReport

HONEST = {
    "BF16": Setup(),
    "FP32, eager attention": Setup("float32", attention="eager"),
    "FP16, batches of 4": Setup("float16", batch=4),
    "BF16, batches of 5, eager, recurrent prefill": Setup(batch=5, attention="eager", recurrent_prefill=True),
    "BF16, weight-only, FP8 KV cache": Setup(rounds_activations=False, fp8_kv_cache=True),
    "BF16, weight-only, no log-probabilities": Setup(rounds_activations=False, logprobs=False),
    "BF16, says that it rounds": Setup(says_what_it_rounds=True),
}
ROUNDING = {"rounds activations": Setup()}
FAULTY = {
    "bf16": {"BF16": Setup()},
    "fp8": ROUNDING,
    "nvfp4": ROUNDING | {"weight-only": Setup(rounds_activations=False)},
}


def outcomes(
    label: str, folder: Path, faults: dict[str, object], setups: dict[str, Setup]
) -> Iterator[SmokeReport]:
    for (name, fault), (kind, setup) in itertools.product(faults.items(), setups.items()):
        report = Server(folder, setup, fault).smoke()
        first = report.agreements[0]
        figures = (
            f"off by {first.logprob_error or math.nan:.3f}; {first.smallest_fault or math.nan:.3f} would show"
        )
        print(f"{label:16} {name:36} {kind:46} {report.verdict:12} {figures}", flush=True)
        yield report


def size_of(folder: Path, fault: object) -> float:
    """Returns the fault's own error in nats, on a server that rounds nothing else."""
    report = Server(folder, Setup(rounds_activations=False, says_what_it_rounds=True), fault).smoke()
    return max(agreement.logprob_error or 0 for agreement in report.agreements)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bases", nargs="*", type=Path)
    parser.add_argument("--formats", nargs="+", default=["bf16", "fp8", "nvfp4"])
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)  # The models are small.
    honest, faulty, missed = Counter[str](), Counter[str](), [0.0]
    with tempfile.TemporaryDirectory() as scratch:
        bases = arguments.bases or [decoded_example(Path(scratch, "example"))]
        bases += [fine_tuned(base, Path(scratch, f"{base.name}-tuned"), TUNING_TEXT) for base in bases]
        for base, name in itertools.product(bases, arguments.formats):
            label = f"{base.name} {name}"
            folder = base if name == "bf16" else exported(base, name, Path(scratch, label))
            honest.update(report.verdict for report in outcomes(label, folder, {"honest": None}, HONEST))
            for title, fault in (FAULTS | LAYER_FAULTS).items():
                verdicts = [
                    report.verdict for report in outcomes(label, folder, {title: fault}, FAULTY[name])
                ]
                faulty.update(verdicts)
                missed += [size_of(folder, fault)] if "passed" in verdicts else []
    print(f"honest servers: {dict(honest)}\nfaults: {dict(faulty)}")
    print(f"the largest fault that passed is off by {max(missed):.3f} nats")


if __name__ == "__main__":
    main()
