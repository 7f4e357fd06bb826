"""`selftest` with no host, and with a fake `trtllm-serve`. tests/host has the real one."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import trtllm_qwen35
from tests.fixtures import edited
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL
from trtllm_qwen35.commands.selftest import selftest
from trtllm_qwen35.findings import Qwen35Error, error

COUNT = len(json.loads((EXAMPLE_MODEL / "answers.json").read_text()))
START = f"""#!{sys.executable}
import http.server, json, os, pathlib, shutil, subprocess, sys, time
here = pathlib.Path(__file__).parent
workers = [subprocess.Popen(["sleep", "120"])]
def started():
    (here / "new").write_text(json.dumps([os.getpid(), *(worker.pid for worker in workers)]))
    (here / "new").rename(here / "pids")
"""
DIES = """
started()
print("loading\\n" * 5000 + "no kernel image is available", flush=True)
sys.exit(3)
"""
HANGS = """
workers.append(subprocess.Popen(["sleep", "120"], start_new_session=True))  # as MPI's are
print("still compiling")
started()
time.sleep(120)
"""
ANSWERS_WRONGLY = """
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        choice = {"finish_reason": "stop", "text": "Lyon", "message": {"content": "Lyon"}}
        self.send_response(500 if self.path == "/v1/completions" else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{"id": "fake"}], "choices": [choice]}).encode())
    do_POST = do_GET
started()
http.server.HTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
"""


@pytest.fixture
def fake_host(tmp_path, monkeypatch):
    (tmp_path / "tensorrt_llm").mkdir()
    (tmp_path / "tensorrt_llm" / "__init__.py").write_text("raise ImportError('libcuda.so.1 is missing')")
    (tmp_path / "tensorrt_llm" / "version.py").write_text('__version__ = "1.2.1"')
    monkeypatch.syspath_prepend(tmp_path)
    for variable in ("PYTHONPATH", "PATH"):
        monkeypatch.setenv(variable, str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("TRTLLM_QWEN35", "0")  # spares the adapters' imports

    def install(behaviour):
        (tmp_path / "trtllm-serve").write_text(START + behaviour)
        (tmp_path / "trtllm-serve").chmod(0o755)

    return install


def eventually(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def assert_nothing_runs(folder):
    eventually(lambda: all(map(has_ended, json.loads((folder / "pids").read_text()))))


@pytest.mark.slow
def test_passes_without_a_host_and_says_what_it_left_out(cli):
    result = cli("selftest")
    assert result.exit_code == 0, result.stdout
    facts = (torch.__version__, transformers.__version__, "active in a child")
    how = "smoke passed"
    for fact in (*facts, "TensorRT-LLM is not installed", f"{COUNT} of {COUNT} answers right", how):
        assert fact in result.stdout


def test_wrong_answer_fails_where_nothing_can_serve(cli, tmp_path, monkeypatch):
    def silence_the_mlps(tensors):
        tensors.update(
            {name: 0 * scale + 1e-12 for name, scale in tensors.items() if name.endswith("_scale_2")}
        )

    monkeypatch.setattr(selftest, "EXAMPLE_MODEL", edited(EXAMPLE_MODEL, tmp_path, tensors=silence_the_mlps))
    obstacle = error("package-missing", "it needs uvicorn", "install it")
    monkeypatch.setattr(selftest, "require_packages", mock.Mock(side_effect=Qwen35Error(obstacle)))
    result = cli("selftest")
    assert result.exit_code == 1
    for fact in ("error[answer-wrong]", "no server was tested: it needs uvicorn", "selftest FAILED"):
        assert fact in result.stdout


@pytest.mark.skipif(
    transformers.__version__.startswith("4."), reason="the faults are planted in Transformers 5"
)
@pytest.mark.parametrize(
    "fault", ["no RoPE", "default rope_theta", "RoPE on neighbours", "no norm offset", "norm offset twice"]
)
def test_a_wrong_rope_or_norm_changes_the_answers(cli, monkeypatch, fault):
    from tests.smoke.servers import FAULTS
    from trtllm_qwen35.engines.embedded.runtime import model

    load, obstacle = model.load_on, error("package-missing", "it needs uvicorn", "install it")

    @torch.no_grad()
    def load_with_the_fault(*args):
        loaded = load(*args)
        patches.enter_context(FAULTS[fault](loaded) or contextlib.nullcontext())
        return loaded

    monkeypatch.setattr(model, "load_on", load_with_the_fault)
    monkeypatch.setattr(selftest, "require_packages", mock.Mock(side_effect=Qwen35Error(obstacle)))
    with contextlib.ExitStack() as patches:
        result = cli("selftest")
    assert result.exit_code == 1 and "error[answer-wrong]" in result.stdout


def test_a_server_that_answers_wrongly_fails(cli, fake_host, tmp_path):
    fake_host(ANSWERS_WRONGLY)
    report = cli("selftest").stdout
    assert report.count("error[answer-wrong]: pytorch backend:") == COUNT, report
    for fact in ("got 'Lyon'", "smoke FAILED", "note[server-log]", '"POST /v1/completions HTTP/1.1" 500'):
        assert fact in report
    assert_nothing_runs(tmp_path)


def test_a_server_that_dies_is_reported_with_its_log_and_the_installation(cli, fake_host, tmp_path):
    fake_host(DIES)
    result = cli("selftest")
    assert result.exit_code == 1 and len(result.stdout.splitlines()) < 100
    facts = ("error[server-start-failed]", "status 3", "\n  | no kernel image is available\n")
    for fact in (*facts, "error[hook-inactive]", "libcuda.so.1 is missing"):
        assert fact in result.stdout
    assert "_autodeploy backend" not in result.stdout
    assert_nothing_runs(tmp_path)


def test_a_server_that_never_starts_is_stopped(cli, fake_host, tmp_path):
    fake_host(HANGS)
    report = cli("selftest", "--timeout", 4).stdout
    assert "had not started after 4 seconds" in report and "| still compiling" in report
    assert_nothing_runs(tmp_path)


@pytest.mark.parametrize("stop", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_a_signal_stops_the_server(fake_host, tmp_path, stop):
    fake_host(HANGS)
    with subprocess.Popen(
        [sys.executable, "-m", "trtllm_qwen35", "selftest", "--timeout", "100"],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as child:
        eventually((tmp_path / "pids").exists)
        child.send_signal(stop)
        assert child.wait(60) == 1
    assert_nothing_runs(tmp_path)


def test_a_native_host_gets_a_checkpoint_that_it_takes(cli, fake_host, tmp_path):
    release, model = "1.3.0rc14", tmp_path / "tensorrt_llm/_torch/models/modeling_qwen3_5.py"
    model.parent.mkdir(parents=True)
    model.touch()
    (tmp_path / "tensorrt_llm" / "version.py").write_text(f'__version__ = "{release}"')
    fake_host("shutil.copytree(sys.argv[1], here / 'served')" + DIES)
    cli("selftest")

    def needs_convert(folder):
        return "needs-convert" in [f.code for f in trtllm_qwen35.check(folder, trtllm=release).findings]

    assert (tmp_path / "served" / "config.json").is_file()
    assert needs_convert(EXAMPLE_MODEL) and not needs_convert(tmp_path / "served")
