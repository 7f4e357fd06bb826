"""Our routes in the host's own server: how they get there, what they keep of it, and how they fail."""

import json
import signal
from unittest import mock

import httpx
import pytest

from tests.api.support import get, post
from tests.host.conftest import RemoteError, Server
from tests.host.scenarios import listening, serving
from tests.host.speculation import probes
from trtllm_qwen35.api.protocols.chat import ChatRequest
from trtllm_qwen35.api.protocols.choices import ResponseFormat, StreamOptions
from trtllm_qwen35.api.protocols.completions import CompletionRequest
from trtllm_qwen35.api.protocols.responses_request import ResponsesRequest
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL

FORMS = {
    "CompletionRequest": CompletionRequest,
    "ChatCompletionRequest": ChatRequest,
    "ResponsesRequest": ResponsesRequest,
    "StreamOptions": StreamOptions,
    "ResponseFormat": ResponseFormat,
}
REQUESTS = {
    "CompletionRequest": ("completions", {"prompt": "Hi", "max_tokens": 2}),
    "ChatCompletionRequest": (
        "chat/completions",
        {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
    ),
    "ResponsesRequest": ("responses", {"input": "Hi", "max_output_tokens": 2}),
}
# Every other field is honoured, which `tests/api` shows, or can't change a reply.
REFUSED = {
    **dict.fromkeys(("use_beam_search", "return_context_logits", "background"), True),
    "lora_request": {"lora_name": "a"},
    "disaggregated_params": {"request_type": "context_only"},
    "best_of": 2,
    "suffix": "x",
    "truncation": "auto",
    "request_id": "mine",
}


def _walk_the_fields():
    from tensorrt_llm.serve import openai_protocol

    fields = {name: getattr(openai_protocol, name).model_fields for name in FORMS}
    answers = {}
    with serving(EXAMPLE_MODEL) as llm, listening(llm) as url:
        for name, (route, body) in REQUESTS.items():
            defaults = {
                key: field.default
                for key, field in fields[name].items()
                if type(field.default) in (bool, int, float, str)
            }
            answers[name, None] = post(url, route, **defaults | body).json().get("error")
            for key in REFUSED.keys() & fields[name].keys():
                answers[name, key] = post(url, route, **body | {key: REFUSED[key]}).json()["error"]["param"]
        with mock.patch("tensorrt_llm.serve.openai_server.OpenAIServer._extract_metrics") as extract:
            post(url, "completions", prompt="Hi", max_tokens=2)
        assert [call.args[0].finished for call in extract.await_args_list] == [True]
        kept = [get(url, path).status_code for path in ("/version", "/metrics", "/perf_metrics")]
    return {name: list(own) for name, own in fields.items()}, answers, kept


def test_each_field_of_the_hosts_requests_is_honoured_or_refused_by_name(host):
    fields, answers, kept = host.call(_walk_the_fields)
    for name, form in FORMS.items():
        assert not set(fields[name]) - {field.alias or key for key, field in form.model_fields.items()}
    assert answers == {(name, key): key for name, key in answers}
    assert kept == [200] * 3


def _start_without(symbol):
    from tensorrt_llm.serve.openai_server import OpenAIServer

    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(OpenAIServer, symbol)
        with serving(EXAMPLE_MODEL):
            pass


def test_a_server_that_cannot_have_our_routes_does_not_start(host):
    with pytest.raises(RemoteError, match=r"host-unsupported.*OpenAIServer\._extract_metrics"):
        host.call(_start_without, "_extract_metrics")


def _after_the_loop_dies():
    with serving(EXAMPLE_MODEL) as llm, listening(llm) as url:
        healthy = get(url, "/health").status_code
        with mock.patch.object(
            llm._executor.engine.sampler, "sample_async", side_effect=RuntimeError("planted")
        ):
            first = post(url, "completions", prompt="Hi", stream=True)
        return healthy, first.text, get(url, "/health"), post(url, "completions", prompt="Hi")


def test_once_the_loop_has_died_requests_fail_and_health_says_so(host):
    healthy, first, health, later = host.call(_after_the_loop_dies)
    assert healthy == 200 and "planted" in first
    assert (health.status_code, later.status_code) == (503, 503) and "loop has died" in later.text


def _at_the_end_of_a_small_cache(settings, asks_first=False):
    """The worker lowers `max_seq_len` to what its cache holds, and the front end is not told."""
    from tensorrt_llm.llmapi import KvCacheConfig

    options = {"max_seq_len": 512, "kv_cache_config": KvCacheConfig(max_tokens=96)}
    with probes.speculating(EXAMPLE_MODEL, settings, **options) as llm, listening(llm) as url:
        told = get(url, "/v1/models").json()["data"][0]["max_model_len"] if asks_first else None
        answers = [
            post(url, "completions", prompt=[5] * length, ignore_eos=True, temperature=0).json()
            for length in (70, 71, 72, 73, 200, 96)
        ]
        return answers, told, get(url, "/health_generate").status_code


@pytest.mark.parametrize(
    "settings",
    [probes.mtp(3), *(pytest.param(other, marks=pytest.mark.slow) for other in (probes.ngram(3), None))],
)
def test_no_reply_overruns_a_small_cache(host, settings):
    (*replies, too_long, in_the_drafts_room), _, health = host.call(_at_the_end_of_a_small_cache, settings)
    assert [reply.get("error") for reply in replies] == [None] * 4 and health == 200
    context = replies[0]["usage"]["total_tokens"]
    for refused in (too_long, in_the_drafts_room):
        assert f"the context length is {context} tokens" in refused["error"]["message"]


def test_the_model_list_has_the_context_that_a_small_cache_holds(host):
    (reply, *_), told, _ = host.call(_at_the_end_of_a_small_cache, None, asks_first=True)
    assert told == reply["usage"]["total_tokens"] < 512


@pytest.mark.slow
def test_beside_the_hosts_metrics_a_stream_ends_with_an_event_on_sigterm(tree, tmp_path):
    options = {"max_batch_size": 2, "return_perf_metrics": True, "num_postprocess_workers": 2}
    (file := tmp_path / "opts.yaml").write_text(json.dumps(options))
    body = {"prompt": "Hi", "ignore_eos": True, "stream": True}
    with Server(
        tree, EXAMPLE_MODEL, "--extra_llm_api_options", file, env={"TRTLLM_QWEN35_SHUTDOWN_SECONDS": 0}
    ) as server:
        assert post(server.url, "completions", prompt="Hi", max_tokens=2).status_code == 200
        metrics = get(server.url, "/prometheus/metrics").text
        assert "trtllm_qwen35_output_tokens_total 2" in metrics
        with httpx.stream(
            "POST", f"{server.url}/v1/completions", json=body, timeout=60, trust_env=False
        ) as response:
            server.process.send_signal(signal.SIGTERM)
            assert "shut down" in response.read().decode().split("\n\n")[-3]
        server.process.wait(60)
