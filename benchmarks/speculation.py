"""Tokens a step and state memory of each kind of speculation, on the example model.

    python -m benchmarks.speculation

It needs the host rig (docs/host-rig.md), and runs the host's own loop on each release that the rig has.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import speculation  # this module, by a name that the host's process can import
from tests.host.conftest import SOURCES, HostProcess
from tests.host.speculation import probes
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL

DRAFT = Path(__file__).parents[1] / "examples" / "eagle3_draft"
DRAFT_TOKENS = 3
METHODS = {
    "MTP": probes.mtp(DRAFT_TOKENS),
    "EAGLE3": probes.eagle3(DRAFT_TOKENS, DRAFT),
    "n-gram": probes.ngram(DRAFT_TOKENS),
}


class Measurement(NamedTuple):
    replies: list[list[int]]
    steps: int
    """Summed over the requests, with the one that reads each prompt."""
    state_bytes: int


def measure(settings: dict[str, Any] | None, prompts: list[str], is_fused: bool = True) -> Measurement:
    from tensorrt_llm import SamplingParams

    # On Ampere the example runs on Humming, so its MTP head is rounded to INT8 unless fusion is off.
    machine = {"rig": {"sm": 86}, "env": {"TRTLLM_QWEN35_FUSED": str(int(is_fused))}}
    with probes.speculating(EXAMPLE_MODEL, settings, dtype="auto", max_num_tokens=128, **machine) as llm:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        texts = llm.tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
        results = llm.generate(texts, SamplingParams(max_tokens=32), use_tqdm=False)
        return Measurement(
            [result.outputs[0].token_ids for result in results],
            sum(result.decoding_iter for result in results),
            probes.state_bytes(llm),
        )


def main() -> None:
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    from examples.make_example_model import CAPITALS, GREETINGS, PHRASINGS, UNSEEN_PROMPTS

    prompts = [*(PHRASINGS[0].format(country) for country in CAPITALS), *GREETINGS, *UNSEEN_PROMPTS]
    for package in sorted(SOURCES.glob("*/tensorrt_llm")):
        with HostProcess(package.parent) as host:
            plain = host.call(speculation.measure, None, prompts)
            measured = {
                name: host.call(speculation.measure, settings, prompts) for name, settings in METHODS.items()
            }
            measured["MTP, unfused"] = host.call(speculation.measure, METHODS["MTP"], prompts, False)
        for name, found in measured.items():
            same = sum(ours == theirs for ours, theirs in zip(found.replies, plain.replies, strict=True))
            tokens = sum(map(len, found.replies))
            print(
                f"{package.parent.name}, {name}: {tokens / found.steps:.2f} tokens a step, "
                f"{found.state_bytes / plain.state_bytes:.3f} times the state, "
                f"{same} of {len(prompts)} replies the same"
            )


if __name__ == "__main__":
    main()
