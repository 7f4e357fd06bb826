"""An agent's conversation over HTTP, on plain `trtllm-serve`."""

import httpx
import pytest

from tests.fixtures.conversations import TEMPLATES, TOOLS, conversation, least_computed
from tests.host.conftest import Server
from tests.host.reuse.probes import BLOCK
from trtllm_qwen35.hosts.adapters.tokenizer import load_tokenizer
from trtllm_qwen35.reuse.index import LEAST_SAVING_IN_A_CONVERSATION

SMALL_POOL = {"TRTLLM_QWEN35_SNAPSHOT_GIB": "0.0015"}
CHAT = [{"role": "user", "content": "Say something about rivers. " * 16}]


@pytest.fixture(scope="module")
def url(tree, folder):
    sizes = ("--max_batch_size", 2, "--max_seq_len", 4096)
    with Server(tree, folder, *sizes, step_tokens=256, env=SMALL_POOL) as server:
        assert "prefix reuse is on" in server.log
        yield server.url


def post(url, route, **body):
    response = httpx.post(f"{url}/v1/{route}", json={"model": "any", **body}, timeout=120)
    assert response.status_code == 200, response.text
    return response.json()["usage"]


@pytest.mark.every_tree
def test_every_route_and_the_metrics_report_the_cached_tokens(url):
    """The prompt is longer than a step, and chunked prefill was not asked for."""
    cold = post(url, "chat/completions", messages=CHAT, max_tokens=1)
    cached = post(url, "chat/completions", messages=CHAT, max_tokens=1)["prompt_tokens_details"][
        "cached_tokens"
    ]
    assert cold["prompt_tokens_details"]["cached_tokens"] == 0 < cold["prompt_tokens"] - 2 * BLOCK < cached
    assert (
        post(url, "responses", input=CHAT, max_output_tokens=1)["input_tokens_details"]["cached_tokens"]
        == cached
    )
    assert post(url, "messages", messages=CHAT, max_tokens=1)["cache_read_input_tokens"] == cached
    plain = [
        post(url, "completions", prompt="x" * 300, max_tokens=1)["prompt_tokens_details"] for _ in range(2)
    ]
    assert plain == [{"cached_tokens": 0}, {"cached_tokens": 288}]
    assert (
        f"trtllm_qwen35_cached_tokens_total {3 * cached + 288}.0"
        in httpx.get(f"{url}/prometheus/metrics").text
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "template",
    TEMPLATES or [pytest.param(None, marks=pytest.mark.skip(reason="../shared is absent"))],
    ids=lambda file: file and file.stem,
)
def test_a_tool_loop_longer_than_the_pool_and_then_a_user_message(url, folder, template):
    tokenizer, text = load_tokenizer(folder), template.read_text()
    chats = list(conversation(template.name, turns=9, user_every=8, system=200, results=(20, 60)))
    prompts = [
        tokenizer.encode(
            tokenizer.apply_chat_template(
                chat, TOOLS, chat_template=text, add_generation_prompt=True, tokenize=False
            )
        )
        for chat in chats
    ]
    usages = [
        post(url, "completions", prompt=prompt, max_tokens=1, cache_salt=template.name) for prompt in prompts
    ]
    computed = [usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
    excess = [tokens - least for tokens, least in zip(computed, least_computed(prompts), strict=True)]
    assert max(excess) < LEAST_SAVING_IN_A_CONVERSATION + 2 * BLOCK, excess
