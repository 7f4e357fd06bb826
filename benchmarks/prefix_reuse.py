"""The prompt tokens that an agent's conversation makes the host's serving loop compute, on a CPU.

    python -m benchmarks.prefix_reuse TEMPLATE... [--tree FOLDER] [--turns 50] [--agents 1 8]

A TEMPLATE is a chat template's file. The model is a test's, with a token for each byte. Its pool holds as
many snapshots as the 27B's does by default. Run it in a checkout after `make setup`.
Targets: at most 1.15 times the least possible, and with no hits at most 1.03 times the prefill's time.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import prefix_reuse  # The host's process can't import functions from `__main__`.
from tests.fixtures import edited, made
from tests.fixtures.conversations import TOOLS, conversation, least_computed
from tests.host.conftest import TREES, HostProcess
from tests.host.reuse import probes
from trtllm_qwen35.hosts.adapters.tokenizer import load_tokenizer

CONTEXT, STEP = 32768, 2048
POOL_OF_27 = {"TRTLLM_QWEN35_SNAPSHOT_GIB": "0.00862"}
SIZES = {"max_seq_len": CONTEXT, "max_num_tokens": STEP, "max_batch_size": 8, "cuda_graph_config": None}


def computed_tokens(llm: Any, rounds: list[list[list[int]]]) -> int:
    """In each round, every agent sends its next prompt at once.

    The count depends on the scheduler and the caches alone, so the decoder's layers are skipped.
    """
    decoder, total = llm._executor.engine.model_engine.model.model, 0
    decoder.forward = lambda input_ids, **_: decoder.embed_tokens(input_ids)
    for prompts in rounds:
        for result in [probes.submit(llm, prompt, max_tokens=1, logprobs=None) for prompt in prompts]:
            total += len(result.result(3600).prompt_token_ids) - result.cached_tokens
    return total


def cold_seconds(llm: Any, prompts: list[list[int]]) -> float:
    start = time.process_time()
    for number, prompt in enumerate(prompts):
        probes.submit(llm, prompt, salt=str(number), max_tokens=1, logprobs=None).result(3600)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("templates", nargs="+", type=Path)
    parser.add_argument("--tree", type=Path, default=TREES[-1] if TREES else None)
    parser.add_argument("--turns", type=int, default=50)
    parser.add_argument("--agents", type=int, nargs="+", default=[1, 8])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, HostProcess(arguments.tree, timeout=7200) as host:
        folder = edited(
            made("dense-vlm-bf16"),
            Path(scratch),
            config=lambda c: c["text_config"].update(max_position_embeddings=CONTEXT),
        )
        tokenizer = load_tokenizer(folder)

        def call(scenario: Any, prompts: Any, **options: Any) -> Any:
            with contextlib.redirect_stdout(None):
                return host.call(probes.run, scenario, folder, prompts, env=POOL_OF_27, **SIZES, **options)

        def prompts_of(template: Path, agent: int) -> list[list[int]]:
            settings = {
                "chat_template": template.read_text(),
                "add_generation_prompt": True,
                "tokenize": False,
            }
            chats = conversation(agent, arguments.turns)
            return [
                tokenizer.encode(tokenizer.apply_chat_template(chat, TOOLS, **settings)) for chat in chats
            ]

        print(f"{'template':18} agents  longest  reuse off  computed     least  ratio")
        for template in arguments.templates:
            for agents in arguments.agents:
                rounds = [
                    list(sent) for sent in zip(*(prompts_of(template, n) for n in range(agents)), strict=True)
                ]
                every = [prompt for prompts in rounds for prompt in prompts]
                computed, least = call(prefix_reuse.computed_tokens, rounds), sum(least_computed(every))
                figures = f"{max(map(len, every)):8} {sum(map(len, every)):10} {computed:9} {least:9}"
                print(f"{template.stem:18} {agents:6} {figures} {computed / least:6.3f}", flush=True)
        cold = prompts_of(arguments.templates[0], 0)[:16:5]
        off = {"kv_cache_config": {"enable_block_reuse": False}, "enable_chunked_prefill": True}
        ratios = [
            call(prefix_reuse.cold_seconds, cold) / call(prefix_reuse.cold_seconds, cold, **off)
            for _ in range(5)
        ]
        print(
            f"with no hits, prefill takes {statistics.median(ratios):.3f} times the CPU time "
            f"({min(ratios):.3f} to {max(ratios):.3f})"
        )


if __name__ == "__main__":
    main()
