"""The scripts in examples/. No container runs here: deploy.sh is given a `docker` that prints its words."""

import json
import os
import runpy
import shlex
import subprocess
import sys

import pytest
import torch
import transformers

import trtllm_qwen35
from tests.fixtures import edited, expected, made, read_tensors, relative_error
from tests.fixtures.cache import REPOSITORY
from tests.smoke.fake_server import Fake, listening

EXAMPLES = REPOSITORY / "examples"
DEPLOY = EXAMPLES / "container" / "deploy.sh"
BASE = "dense-vlm-bf16"
needs_qwen3_5 = pytest.mark.skipif(not hasattr(transformers, "Qwen3_5ForCausalLM"), reason="Transformers 4")

needs_modelopt = pytest.mark.skipif(sys.version_info < (3, 11), reason="ModelOpt 0.49 needs Python 3.11")


def run(script, *words):
    runpy.run_path(str(EXAMPLES / script))["main"]([str(word) for word in words])


def last_command(capsys):
    return shlex.split(capsys.readouterr().out.splitlines()[-1])


def test_the_readme_indexes_every_file():
    readme = (EXAMPLES / "README.md").read_text()
    files = [*EXAMPLES.glob("*.py"), *EXAMPLES.glob("container/*")]
    assert [file for file in files if f"]({file.relative_to(EXAMPLES)})" not in readme] == []


@pytest.fixture
def calibration(tmp_path):
    file = tmp_path / "samples.txt"
    file.write_text("The quick brown fox jumps over 13 lazy dogs.\ndef add(a, b): return a + b\n" * 2)
    return file


@needs_qwen3_5
@needs_modelopt
@pytest.mark.parametrize(
    ("name", "flags", "mlp", "attention"),
    [
        (BASE, (), torch.uint8, torch.bfloat16),
        pytest.param(BASE, ("--format=fp8",), *[torch.float8_e4m3fn] * 2, marks=pytest.mark.slow),
        pytest.param("moe-vlm-bf16", ("--format=nvfp4",), torch.uint8, torch.uint8, marks=pytest.mark.slow),
    ],
)
def test_quantize_writes_a_whole_export_that_passes_smoke(
    name, flags, mlp, attention, calibration, tmp_path, capsys
):
    base, export = edited(made(name), tmp_path / "base"), tmp_path / "export"
    (base / "preprocessor_config.json").write_text('{"patch_size": 4}')
    run("quantize.py", base, export, "--calibration", calibration, "--length", 64, *flags)
    assert last_command(capsys) == ["trtllm-qwen35", "smoke", str(export), "--against", str(base)]

    before, after = read_tensors(base), read_tensors(export)
    layer = {key: tensor.dtype for key, tensor in after.items() if "language_model.layers.3." in key}
    assert {dtype for key, dtype in layer.items() if key.endswith("down_proj.weight")} == {mlp}
    assert {dtype for key, dtype in layer.items() if key.endswith("q_proj.weight")} == {attention}
    for prefix in ("mtp.", "model.visual."):
        kept = [key for key in before if key.startswith(prefix)]
        assert kept and all(torch.equal(before[key], after[key]) for key in kept)
    for file in ("tokenizer.json", "chat_template.jinja", "preprocessor_config.json"):
        assert (export / file).read_bytes() == (base / file).read_bytes()
    report = trtllm_qwen35.smoke(export, against=base)
    assert report.ok and report.comparison.kl > 0, str(report)


@needs_qwen3_5
@needs_modelopt
def test_bad_input_is_refused_before_anything_is_written(calibration, tmp_path, capsys):
    out, quantized = tmp_path / "out", made("dense-text-fp8")
    for cause, words in [
        ("exists", ("quantize.py", made(BASE), tmp_path, "--calibration", calibration)),
        ("missing or empty", ("quantize.py", made(BASE), out, "--calibration", tmp_path / "none")),
        ("quantized", ("quantize.py", quantized, out, "--calibration", calibration)),
        ("exists", ("text_only_finetune.py", made(BASE), tmp_path)),
        ("quantized", ("text_only_finetune.py", quantized, out)),
    ]:
        with pytest.raises(SystemExit) as stopped:
            run(*words)
        assert cause in f"{stopped.value} {capsys.readouterr().err}"
    assert list(tmp_path.iterdir()) == [calibration]


@needs_qwen3_5
def test_the_text_only_model_computes_what_its_base_does(tmp_path, capsys):
    out = tmp_path / "finetune"
    run("text_only_finetune.py", made(BASE), out, "--gpu", "rtx5090", "--trtllm", "1.2.1")
    assert last_command(capsys) == ["trtllm-qwen35", "serve", str(out)]
    assert json.loads((out / "config.json").read_text())["architectures"] == ["Qwen3_5ForCausalLM"]
    assert not any("visual" in name or "mtp" in name for name in read_tensors(out))
    ids, logits = expected(made(BASE))
    assert relative_error(trtllm_qwen35.load_model(out, dtype=torch.float32)(ids).logits, logits) < 1e-4


class Scripted(Fake):
    def __init__(self, *replies):
        self.replies, self.requests = iter(replies), []

    def message(self, body):
        return next(self.replies)


def call(number, arguments):
    return {
        "id": f"c{number}",
        "type": "function",
        "function": {"name": "get_weather", "arguments": arguments},
    }


def chat(server, monkeypatch):
    pytest.importorskip("openai")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def answer(handler, body):
        status, reply = server(handler, body)
        if isinstance(reply, str):
            return status, reply
        handler.send_response(status)
        handler.send_header("Content-Type", "application/json")
        handler.end_headers()
        handler.wfile.write(json.dumps(reply).encode())

    with listening(answer) as url:
        run("openai_client.py", "Warm?", "--base_url", f"{url}/v1")


def test_the_client_streams_reasoning_and_answers_tool_calls(monkeypatch, capsys):
    calls = [call(1, '{"city": "Paris"}'), call(2, '{"town": "Rome"}')]
    first = {"reasoning_content": "I need both.", "content": "", "tool_calls": calls}
    second = {"reasoning_content": "", "content": "Again.", "tool_calls": [call(3, '{"city": "Rome"}')]}
    last = {"reasoning_content": "Both are 18.", "content": "Neither."}
    server = Scripted((first, "tool_calls"), (second, "tool_calls"), (last, "stop"))
    chat(server, monkeypatch)

    assert capsys.readouterr().out.endswith("[reasoning_content] Both are 18.\n[content] Neither.\n")
    body = server.requests[-1][1]
    assert (body["model"], body["tools"][0]["function"]["name"]) == ("served", "get_weather")
    user, one, paris, wrong, two, rome = body["messages"]
    assert user == {"role": "user", "content": "Warm?"}
    assert one == {"role": "assistant", "reasoning": "I need both.", "content": "", "tool_calls": calls}
    assert (two["content"], two["tool_calls"]) == ("Again.", second["tool_calls"])
    assert [result["tool_call_id"] for result in (paris, wrong, rome)] == ["c1", "c2", "c3"]
    assert [json.loads(result["content"])["city"] for result in (paris, rome)] == ["Paris", "Rome"]
    assert "town" in json.loads(wrong["content"])["error"]


def test_the_client_reports_a_reply_that_was_cut_off(monkeypatch):
    with pytest.raises(SystemExit, match="cut off"):
        chat(Scripted(({"reasoning_content": "Let me"}, "length")), monkeypatch)


@pytest.fixture
def deploy(tmp_path):
    docker = tmp_path / "docker"
    docker.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    docker.chmod(0o755)
    (tmp_path / "my model").mkdir()
    for file in ("my model/config.json", "opts.yaml", "trtllm_qwen35-1-py3-none-any.whl"):
        (tmp_path / file).touch()

    def start(*words, **variables):
        environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"} | variables
        return subprocess.run([DEPLOY, *words], cwd=tmp_path, env=environment, capture_output=True, text=True)

    return start


def values(words, flag):
    return [words[index + 1] for index, word in enumerate(words) if word == flag]


def test_the_image_is_built_offline_into_site_packages(deploy):
    subprocess.run(["bash", "-n", DEPLOY], check=True)
    words = deploy("build", ".", TRTLLM="1.3.0rc6").stdout.splitlines()
    assert (words[0], words[-1], values(words, "--network")) == ("build", ".", ["none"])
    assert "humming-kernels" in deploy("build", ".").stderr
    assert values(words, "--build-arg") == ["TRTLLM=1.3.0rc6"]
    (dockerfile,) = values(words, "--file")
    lines = (REPOSITORY / dockerfile).read_text().splitlines()
    (install,) = (set(line.split()) for line in lines if line.startswith("RUN"))
    assert {"--no-index", "--no-deps"} <= install and "--target" not in install


def test_humming_is_turned_off_by_its_variable(deploy):
    assert "TRTLLM_QWEN35_HUMMING=0" in deploy("serve", "my model", "--no_humming").stderr
    assert "TRTLLM_QWEN35_HUMMING" in values(
        deploy("serve", "my model", TRTLLM_QWEN35_HUMMING="0").stdout.split(), "-x"
    )


def test_mounts_are_read_only_and_switches_reach_every_rank(deploy, tmp_path):
    settings = {"GPUS": "2", "CONFIG": "opts.yaml", "TRTLLM_QWEN35_W4A4": "1"}
    words = deploy("serve", "my model", "--max_seq_len", "4096", **settings).stdout.splitlines()
    image = words.index("trtllm-qwen35:1.2.1")
    mounts = [
        f"{tmp_path}/my model:/model:ro",
        "trtllm-qwen35-kernels:/root/.humming",
        f"{tmp_path}/opts.yaml:/options.yaml:ro",
    ]
    assert values(words[:image], "--volume") == mounts
    assert values(words[:image], "--env") == ["HF_HUB_OFFLINE=1", "TRTLLM_QWEN35_W4A4=1"]
    assert shlex.join(words[image + 1 :]) == (
        "mpirun --allow-run-as-root -n 2 -x TRTLLM_QWEN35_W4A4 trtllm-llmapi-launch trtllm-qwen35"
        " serve /model --host 0.0.0.0 --port 8000 --tp_size 2"
        " --extra_llm_api_options /options.yaml --max_seq_len 4096"
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ((), "usage"),
        (("serve",), "name a folder"),
        (("build", "my model"), "one wheel"),
        (("serve", "."), "no config.json"),
        (("serve", "my model", "--w4a4"), "TRTLLM_QWEN35_W4A4=1"),
    ],
)
def test_deploy_refuses_before_it_runs_docker(deploy, words, cause):
    result = deploy(*words)
    assert result.returncode and cause in result.stderr and not result.stdout
