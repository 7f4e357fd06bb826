"""`trtllm-qwen35 serve` with no host, over real HTTP on a loopback port."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import time

import pytest

import trtllm_qwen35
from tests.fixtures import edited, made
from trtllm_qwen35 import Qwen35Error
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL
from trtllm_qwen35.engines.embedded.runtime import server as embedded
from trtllm_qwen35.hosts.adapters.tokenizer import load_tokenizer

CASE = json.loads((EXAMPLE_MODEL / "answers.json").read_text())[0]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


class Client:
    def __init__(self, port, process, log):
        self.port, self.process, self.log = port, process, log

    def request(self, path, body=None):
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        ) as connection:
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, data, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read().decode()

    def chat(self, content=CASE["prompt"], **more):
        body = {"model": "any", "messages": [{"role": "user", "content": content}], "temperature": 0}
        return self.request("/v1/chat/completions", body | more)

    def reply(self, *args, **more):
        status, text = self.chat(*args, **more)
        assert status == 200, text + self.log.read_text()
        return json.loads(text)["choices"][0]["message"]["content"]


@contextlib.contextmanager
def serving(checkpoint, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "trtllm_qwen35", "serve", str(checkpoint), "--port", str(port)]
    log, environment = folder / "server.log", os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
    client, deadline = Client(port, process, log), time.monotonic() + 300
    try:
        while True:
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            with contextlib.suppress(OSError):
                client.request("/health")
                break
            time.sleep(0.2)
        yield client
    finally:
        process.terminate()
        process.wait(60)


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    with serving("example", tmp_path_factory.mktemp("example")) as client:
        yield client


def refusal_of(source, port=0):
    with pytest.raises(Qwen35Error) as refused:
        embedded.serve(str(source), "127.0.0.1", port)
    return refused.value.findings[0]


def test_says_which_engine_runs_and_where(example):
    log = example.log.read_text()
    assert "engine: embedded" in log and f"http://localhost:{example.port}" in log


def test_chat(example):
    choice = json.loads(example.chat()[1])["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == (CASE["answer"], "stop")
    assert example.reply([{"type": "text", "text": CASE["prompt"]}]) == CASE["answer"]


def test_streamed_chat(example):
    lines = example.chat(stream=True)[1].splitlines()
    chunks = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
    assert "".join(chunk["delta"].get("content", "") for chunk in chunks) == CASE["answer"]
    assert chunks[-1]["finish_reason"] == "stop"


def test_max_tokens(example):
    completion = json.loads(example.chat(max_tokens=2)[1])
    assert (completion["usage"]["completion_tokens"], completion["choices"][0]["finish_reason"]) == (
        2,
        "length",
    )


def test_temperature_samples(example):
    assert example.reply(temperature=100, max_tokens=12, seed=1) != example.reply(max_tokens=12)


def test_only_the_checkpoint_is_ever_loaded(example):
    other = str(made("dense-vlm-bf16"))
    assert example.reply(model=other) == CASE["answer"]
    listed = json.loads(example.request("/v1/models")[1])["data"]
    assert [model["id"] for model in listed] == [str(EXAMPLE_MODEL)]


@pytest.mark.parametrize("stream", [False, True])
def test_image_is_refused(example, stream):
    status, text = example.chat([{"type": "text", "text": "What is this?"}, IMAGE], stream=stream)
    assert status == 400 and "text only" in text and "image_url" in text


def test_image_is_refused_by_the_responses_api(example):
    part = {"type": "input_image", "image_url": IMAGE["image_url"]["url"]}
    status, text = example.request("/v1/responses", {"input": [{"role": "user", "content": [part]}]})
    assert status == 400 and "text only" in text


@pytest.mark.parametrize("field", [{"messages": []}, {"generation_config": "{}"}])
def test_unusable_field_is_named(example, field):
    status, text = example.chat(**field)
    assert status == 400 and next(iter(field)) in text


def test_fp8_follows_the_oracle_stops_on_the_tokenizers_token_and_shuts_down(tmp_path):
    folder = edited(made("dense-text-fp8"), tmp_path / "with @ in its name")
    oracle, tokenizer = json.loads((folder / "oracle" / "reply.json").read_text()), load_tokenizer(folder)
    tokens, prompt = oracle["token_ids"], oracle["messages"][0]["content"]
    end = tokens.index(tokens[2])
    assert end > 0 and min(oracle["margins"][: end + 1]) > 0.05, "BF16 might choose other tokens"
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["eos_token"] = tokenizer.convert_ids_to_tokens(tokens[end])
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with serving(folder, tmp_path) as client:
        completion = json.loads(client.chat(prompt, max_tokens=20)[1])
        assert completion["usage"]["completion_tokens"] == end + 1
        assert completion["choices"][0]["message"]["content"].startswith(tokenizer.decode(tokens[:end]))
        client.process.terminate()
        assert client.process.wait(60) == 0
    assert not any(word in client.log.read_text() for word in ("Traceback", "leaked"))


def test_damaged_checkpoint_is_refused_before_the_server_starts():
    with pytest.raises(Qwen35Error) as loading:
        trtllm_qwen35.load_model(made("dense-text-nvfp4-awq"))
    assert refusal_of(made("dense-text-nvfp4-awq")) == loading.value.findings[0]


def test_missing_tokenizer_is_refused(tmp_path):
    (edited(EXAMPLE_MODEL, tmp_path) / "tokenizer.json").unlink()
    assert refusal_of(tmp_path).code == "tokenizer-unreadable"


def test_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert refusal_of(EXAMPLE_MODEL, taken.getsockname()[1]).code == "address-unavailable"


def test_missing_package_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    finding = refusal_of(EXAMPLE_MODEL)
    assert "uvicorn" in finding.message and 'pip install ".[embedded]"' in finding.fix


def test_a_request_that_goes_on_neither_outlives_its_client_nor_delays_the_shutdown(tmp_path):
    folder = edited(
        made("dense-text-fp8"), tmp_path / "model", lambda c: c.update(max_position_embeddings=10**6)
    )
    body = {"prompt": "Hi", "max_tokens": 900_000, "ignore_eos": True}
    with serving(folder, tmp_path) as client:
        for stream in (False, True):
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", client.port)) as connection:
                connection.request("POST", "/v1/completions", json.dumps(body | {"stream": stream}))
                time.sleep(1)
            assert client.chat(max_tokens=1)[0] == 200
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", client.port)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body | {"stream": True}))
            response = connection.getresponse()
            client.process.terminate()
            assert "shut down" in response.read().decode().split("\n\n")[-3]
            assert client.process.wait(60) == 0
    assert "Traceback" not in client.log.read_text()
