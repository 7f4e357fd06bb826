"""The real `trtllm-serve` under load, with steps so small that most prompts take several."""

import concurrent.futures
import contextlib
import json
import random

import httpx
import pytest
import torch

from tests.host import releases
from tests.host.autodeploy.scenarios import QUICK
from tests.host.conftest import Server
from tests.host.scenarios import largest

BATCH, STEP, LONGEST = 8, 32, 4096
OPTIONS = {
    "dtype": "float32",
    "max_batch_size": BATCH,
    "max_num_tokens": STEP,
    "max_seq_len": LONGEST,
    "enable_chunked_prefill": True,
    "kv_cache_config": {"tokens_per_block": 16},
}
MORE = {"pytorch": {"cuda_graph_config": {"enable_padding": True}}, "_autodeploy": {"transforms": QUICK}}


@pytest.fixture(scope="module", params=MORE)
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def client(tree, backend, folder, tmp_path_factory):
    file = tmp_path_factory.mktemp("options") / "opts.yaml"
    file.write_text(json.dumps(OPTIONS | MORE[backend]))
    with (
        Server(tree, folder, "--backend", backend, "--extra_llm_api_options", file) as server,
        httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client,
    ):
        yield client
        print(server.log)


def prompt(length):
    return random.Random(length).choices(range(256), k=length)


def body(ids, max_tokens, **more):
    common = {"model": "any", "temperature": 0, "ignore_eos": True, "detokenize": False}
    return common | {"prompt": ids, "max_tokens": max_tokens} | more


def complete(client, ids, max_tokens=6, **more):
    response = client.post("/v1/completions", json=body(ids, max_tokens, **more))
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def reply(client, ids, **more):
    return complete(client, ids, **more)["token_ids"]


@contextlib.contextmanager
def stream(client, ids, max_tokens):
    with client.stream("POST", "/v1/completions", json=body(ids, max_tokens, stream=True)) as response:
        lines = response.raise_for_status().iter_lines()
        yield (json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {"))


def logprobs_along(oracle, ids, tokens):
    """[len(tokens), vocabulary], from one pass with no cache."""
    logits = oracle(torch.tensor([ids + tokens]), use_cache=False).logits[0]
    return logits[len(ids) - 1 : -1].log_softmax(-1)


def test_concurrent_requests_get_the_replies_that_they_get_alone(client, tree, backend, oracle):
    chunked = releases.chunks_prompts(tree, backend)
    lengths = (100, 1, 33, 5, 49, 32, 70, 17) if chunked else (30, 1, 2, 5, 9, 32, 24, 17)
    prompts = [prompt(length) for length in lengths]
    with concurrent.futures.ThreadPoolExecutor(BATCH) as pool:
        together = list(pool.map(lambda ids: reply(client, ids), prompts))
    assert together == [reply(client, ids) for ids in prompts]
    for ids, tokens in zip(prompts, together, strict=True):
        assert tokens == logprobs_along(oracle, ids, tokens).argmax(-1).tolist()


def test_logprobs_are_the_oracles(client, tree, backend, oracle):
    ids = prompt(75 if releases.chunks_prompts(tree, backend) else 25)
    choice = complete(client, ids, logprobs=1)
    tokens = choice["token_ids"]
    wanted = logprobs_along(oracle, ids, tokens)[range(6), tokens].tolist()
    given = choice["logprobs"]["token_logprobs"]
    assert largest(abs(a - b) for a, b in zip(given, wanted, strict=True)) < 1e-3


def test_a_temperature_varies_replies_within_the_top_k(client, oracle):
    ids = prompt(7)
    replies = [reply(client, ids, temperature=1.0, top_k=5) for _ in range(4)]
    assert len({tuple(tokens) for tokens in replies}) == 4
    for tokens in replies:
        likeliest = logprobs_along(oracle, ids, tokens).topk(5).indices.tolist()
        assert all(token in allowed for token, allowed in zip(tokens, likeliest, strict=True))


def test_logit_bias_is_honoured_and_the_next_request_is_served(client, oracle):
    before, last = reply(client, prompt(6)), oracle.config.get_text_config().vocab_size - 1
    for token in (7, last):  # the tokenizer has fewer tokens than the model has logits
        assert reply(client, prompt(6), logit_bias={token: 100}) == [token] * 6
    assert reply(client, prompt(6)) == before


def test_a_stream_gives_the_reply_a_token_at_a_time(client):
    tokens = reply(client, prompt(9))
    with stream(client, prompt(9), len(tokens)) as events:
        received = [(event["token_ids"], event["finish_reason"]) for event in events]
    assert received == [*(([token], None) for token in tokens[:-1]), (tokens[-1:], "length")]


def test_a_client_that_leaves_frees_its_slot(client):
    """Each stream would hold its slot for thousands of steps, long past the client's timeout."""
    before = reply(client, prompt(11))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with contextlib.ExitStack() as streams:
            held = [streams.enter_context(stream(client, prompt(3), LONGEST - 10)) for _ in range(BATCH)]
            for events in held:
                next(events)
            waiting = pool.submit(reply, client, prompt(11))
            for _ in range(BATCH + 10):
                next(held[-1])
            assert not waiting.done()
        assert waiting.result() == before
