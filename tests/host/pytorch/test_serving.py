"""The real `trtllm-serve`, with nothing but this package installed."""

import contextlib
import json
import re

import httpx
import pytest
from tokenizers import Tokenizer

from tests.check.support import recipe_text
from tests.fixtures import made
from tests.host.conftest import Server, ServerError
from tests.host.releases import unaided_transformers
from trtllm_qwen35 import check
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL
from trtllm_qwen35.engines.requests import Goal, ServingRequest

OPTIONS = """\
max_seq_len: 512
max_num_tokens: 256
max_batch_size: 8
tensor_parallel_size: 1
attn_backend: VANILLA
kv_cache_config:
  enable_block_reuse: false
  free_gpu_memory_fraction: 0.90
  tokens_per_block: 64
"""


def serve(tree, folder, tmp_path, more="", **options):
    (tmp_path / "opts.yaml").write_text(OPTIONS + more)
    flags = ["--backend", "pytorch", "--trust_remote_code", "--extra_llm_api_options", tmp_path / "opts.yaml"]
    return Server(tree, folder, *flags, **options)


def chat(server, messages, max_tokens):
    """The reply, which must be the same streamed and not."""
    url = f"{server.url}/v1/chat/completions"
    body = {"model": "any", "messages": messages, "max_tokens": max_tokens, "temperature": 0}
    whole = httpx.post(url, json=body, timeout=120, trust_env=False).raise_for_status().json()["choices"][0]
    stream = httpx.post(url, json=body | {"stream": True}, timeout=120, trust_env=False).raise_for_status()
    events = [json.loads(line[6:]) for line in stream.text.split("\n") if line.startswith("data: {")]
    streamed = "".join(
        choice["delta"].get("content") or "" for event in events for choice in event["choices"]
    )
    # A stream holds back bytes that are no whole character yet.
    assert streamed.rstrip("\ufffd") == whole["message"]["content"].rstrip("\ufffd")
    return whole["message"]["content"], whole["finish_reason"]


def assert_knows_the_answers(server):
    for case in json.loads((EXAMPLE_MODEL / "answers.json").read_text()):
        assert chat(server, [{"role": "user", "content": case["prompt"]}], 64) == (case["answer"], "stop")


def test_example_model(tree, tmp_path):
    with serve(tree, EXAMPLE_MODEL, tmp_path) as server:
        assert_knows_the_answers(server)
        assert "never run on a GPU" in server.log


@pytest.mark.slow
def test_example_model_with_no_options_and_rounded_activations(tree):
    with Server(tree, EXAMPLE_MODEL, env={"HOST_RIG_ROUND_ACTIVATIONS": "1"}) as server:
        assert_knows_the_answers(server)
        assert "max_batch_size is 256" in server.log


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["dense-text-fp8", "dense-vlm-nvfp4-mlp", "dense-vlm-mixed", "moe-vlm-recipe", "dense-text-nvfp4-tied"],
)
def test_greedy_reply_is_the_oracles(tree, tmp_path, name):
    reply = json.loads((made(name) / "oracle" / "reply.json").read_text())
    text = Tokenizer.from_file(str(made(name) / "tokenizer.json")).decode(reply["token_ids"])
    # These models are random, so BF16 rounding could turn their near ties.
    with serve(tree, made(name), tmp_path, "dtype: float32\n") as server:
        assert chat(server, reply["messages"], len(reply["token_ids"])) == (text, "length")


@pytest.mark.slow
def test_switched_off_the_original_error_is_back(tree, tmp_path):
    with pytest.raises(ServerError, match="model type `qwen3_5` but Transformers does not recognize"):
        serve(
            tree, EXAMPLE_MODEL, tmp_path, transformers=unaided_transformers(tree), env={"TRTLLM_QWEN35": "0"}
        )


@pytest.mark.slow
def test_under_the_hosts_own_transformers(tree, tmp_path):
    with serve(tree, EXAMPLE_MODEL, tmp_path, transformers=unaided_transformers(tree)) as server:
        assert_knows_the_answers(server)


@pytest.mark.slow
def test_check_knows_whether_the_host_takes_numbers_in_quotes(tree, tmp_path):
    """1.2.0rc1 leaves the sizes as text, which our load then refuses."""
    (file := tmp_path / "opts.yaml").write_text(re.sub(r": (\d+)\n", r": '\1'\n", OPTIONS))
    accepted = check(EXAMPLE_MODEL, config=file, trtllm=tree.name).ok
    outcome = contextlib.nullcontext() if accepted else pytest.raises(ServerError, match="without quotes")
    with outcome, Server(tree, EXAMPLE_MODEL, "--extra_llm_api_options", file) as server:
        assert_knows_the_answers(server)


@pytest.mark.slow
@pytest.mark.parametrize("goal", Goal)
@pytest.mark.parametrize("name", ["example", "moe-vlm-recipe"])
def test_a_recipe_starts_and_answers(tree, tmp_path, name, goal):
    """For a GPU so small that its caches fit in a test."""
    folder = EXAMPLE_MODEL if name == "example" else made(name)
    recipe = recipe_text(
        ServingRequest(folder, gpu="sm120:1.55GiB", trtllm=tree.name), goal=goal, context=512
    )
    assert ("speculative_config" in recipe) == (goal is Goal.LATENCY)
    (tmp_path / "opts.yaml").write_text(recipe)
    with Server(tree, folder, "--extra_llm_api_options", tmp_path / "opts.yaml") as server:
        if name == "example":
            assert_knows_the_answers(server)
        else:
            reply = json.loads((folder / "oracle" / "reply.json").read_text())
            first = Tokenizer.from_file(str(folder / "tokenizer.json")).decode(reply["token_ids"][:1])
            assert chat(server, reply["messages"], 1) == (first, "length")
            assert chat(server, reply["messages"], 12)[1] == "length"
