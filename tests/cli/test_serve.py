"""Choosing the engine, and handing over to a fake `trtllm-serve`."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.check.fake_nvml import write_nvml
from tests.check.support import THINKING, with_template
from tests.fixtures import made
from trtllm_qwen35 import open_checkpoint
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL
from trtllm_qwen35.engines.embedded.runtime import server

FAKE_COMMAND = f"""#!{sys.executable}
import json, os, signal, sys
signal.signal(signal.SIGTERM, lambda *_: sys.exit(43))
switches = sorted(name for name in os.environ if name.startswith("TRTLLM_QWEN35"))
print(json.dumps({{"words": sys.argv[1:], "switches": switches, "pid": os.getpid()}}), flush=True)
sys.stdin.read()
sys.exit(42)
"""
SERVE = [sys.executable, "-m", "trtllm_qwen35", "serve"]


@pytest.fixture
def fake_host(tmp_path, monkeypatch):
    (tmp_path / "tensorrt_llm").mkdir()
    (tmp_path / "tensorrt_llm" / "__init__.py").write_text("raise SystemExit('the host was imported')")
    (tmp_path / "tensorrt_llm" / "version.py").write_text('__version__ = "1.2.1"')
    (tmp_path / "trtllm-serve").write_text(FAKE_COMMAND)
    (tmp_path / "trtllm-serve").chmod(0o755)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path


@pytest.fixture
def embedded_starts(monkeypatch):
    starts = []
    monkeypatch.setattr(server, "serve", lambda *args: starts.append(args))
    return starts


def test_hands_over_flags_switches_and_exit_status(fake_host):
    theirs = ["--novel", "-1", "--extra_llm_api_options=a b.yaml"]
    words = [
        "--tp_size",
        "2",
        "example",
        "--force",
        *theirs,
        "--backend",
        "_autodeploy",
        "--w4a4",
        "--port=9",
    ]
    child = subprocess.run([*SERVE, *words], input="", capture_output=True, text=True)
    assert child.returncode == 42
    assert "engine: TensorRT-LLM" in child.stderr
    seen = json.loads(child.stdout)
    ours = ["--backend", "_autodeploy", "--host", "localhost", "--port", "9"]
    assert seen["words"] == [str(EXAMPLE_MODEL), *ours, "--tp_size", "2", *theirs]
    assert seen["switches"] == ["TRTLLM_QWEN35_FORCE", "TRTLLM_QWEN35_W4A4"]


def handed_over(*words):
    """The host's flags after --port's value, or None if it was not started; and what we printed."""
    child = subprocess.run([*SERVE, *map(str, words)], input="", capture_output=True, text=True)
    assert child.returncode == (42 if child.stdout else 1), child.stderr
    return json.loads(child.stdout)["words"][5:] if child.stdout else None, child.stderr


def test_adds_safe_defaults_and_prints_the_command(fake_host, tmp_path):
    flags, printed = handed_over(with_template(tmp_path / "model", THINKING))
    assert flags == ["--enable_chunked_prefill"] and flags[0] in printed


def test_a_native_host_gets_parsers_and_a_copy_of_the_options_with_what_requests_need(fake_host, tmp_path):
    make_native(fake_host)
    (file := tmp_path / "o.yaml").write_text("sampler_type: auto\n")
    flags, _ = handed_over(with_template(tmp_path / "model", THINKING), "--config", file)
    assert flags[2:6] == ["--reasoning_parser", "nano-v3", "--tool_parser", "qwen3_coder"]
    assert flags[-2] == "--extra_llm_api_options" and file.read_text() == "sampler_type: auto\n"
    assert Path(flags[-1]).read_text() == (
        "guided_decoding_backend: xgrammar\nkv_cache_config:\n  mamba_ssm_cache_dtype: "
        "float32\nsampler_type: auto\n"
    )


def test_media_flags_reach_our_routes_and_are_refused_for_others(fake_host, tmp_path):
    words = ["example", "--allowed_media_domains", "a.invalid", "--allowed_local_media_path", str(tmp_path)]
    child = subprocess.run([*SERVE, *words], input="", capture_output=True, text=True)
    assert json.loads(child.stdout)["switches"] == [
        "TRTLLM_QWEN35_ALLOWED_LOCAL_MEDIA_PATH",
        "TRTLLM_QWEN35_ALLOWED_MEDIA_DOMAINS",
    ]
    make_native(fake_host)
    flags, printed = handed_over(*words)
    assert flags is None and "can't be limited" in printed


def test_leaves_what_the_user_chose(fake_host, tmp_path):
    (tmp_path / "o.yaml").write_text("reasoning_parser: deepseek-r1\nenable_chunked_prefill: false\n")
    theirs = ["--config", str(tmp_path / "o.yaml"), "--tool_parser=qwen3_coder"]
    assert handed_over(with_template(tmp_path / "model", THINKING), *theirs)[0] == theirs


def make_native(fake_host, release="1.3.0rc22"):
    (fake_host / "tensorrt_llm/_torch/models").mkdir(parents=True)
    (fake_host / "tensorrt_llm/_torch/models/modeling_qwen3_5.py").touch()
    (fake_host / "tensorrt_llm/version.py").write_text(f'__version__ = "{release}"')
    (fake_host / "transformers").mkdir()
    (fake_host / "transformers/__init__.py").write_text('__version__ = "5.5.4"')


def install_gpu(fake_host, capability, mebibytes=32000):
    write_nvml(fake_host, ("GPU-a", "a GPU", int(capability.replace(".", "")), mebibytes))


def test_gives_a_native_host_a_batch_size(fake_host, tmp_path):
    make_native(fake_host)
    folder = with_template(tmp_path / "model", THINKING)
    assert "--max_batch_size=256" in handed_over(folder)[0]
    assert "--max_batch_size=256" not in handed_over(folder, "--max_batch_size", 3)[0]


def test_leaves_a_native_host_room_for_a_mixed_step(fake_host):
    make_native(fake_host)
    install_gpu(fake_host, "9.0", 1536 + 320)
    flags, _ = handed_over(made("dense-vlm-bf16"), "--max_batch_size", 256)
    assert any(re.fullmatch(r"--free_gpu_memory_fraction=0\.[1-8]\d?", flag) for flag in flags), flags


@pytest.mark.parametrize(
    ("native", "capability", "flags", "chunks"),
    [
        (False, "12.0", [], True),
        (False, "12.0", ["--kv_cache_dtype=fp8"], False),
        (True, "12.0", [], True),
        (True, "12.0", ["--kv_cache_dtype=fp8"], False),
        (True, "10.0", [], True),
    ],
)
def test_adds_no_chunking_that_an_fp8_cache_rules_out(fake_host, native, capability, flags, chunks):
    if native:
        make_native(fake_host, "1.3.0rc25")
    install_gpu(fake_host, capability)
    assert ("--enable_chunked_prefill" in handed_over(made("dense-vlm-recipe"), *flags)[0]) == chunks


def test_stops_on_errors_unless_forced(fake_host, tmp_path):
    words = [with_template(tmp_path / "model", THINKING), "--tp_size", 3]
    flags, printed = handed_over(*words)
    assert flags is None and "error[parallel-size]" in printed
    flags, printed = handed_over(*words, "--force")
    assert flags[:2] == ["--tp_size", "3"] and "error[parallel-size]" in printed


def test_signals_reach_the_host(fake_host):
    with subprocess.Popen([*SERVE, "example"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        seen = json.loads(child.stdout.readline())
        child.send_signal(signal.SIGTERM)
        assert (child.wait(30), seen["pid"], seen["switches"]) == (43, child.pid, [])


def test_host_without_its_command(fake_host):
    (fake_host / "trtllm-serve").unlink()
    child = subprocess.run([*SERVE, "example"], capture_output=True, text=True)
    assert child.returncode == 1 and child.stderr.startswith("error[host-command-missing]")


def test_hosts_backend_without_a_host_names_the_fix(cli):
    result = cli("serve", "example", "--backend", "pytorch")
    assert result.exit_code == 1
    assert "error[host-missing]" in result.stderr and "--backend transformers" in result.stderr


def test_embedded_engine_is_the_default_without_a_host(cli, embedded_starts, caplog):
    assert cli("serve", "example").exit_code == 0
    assert embedded_starts == [(str(EXAMPLE_MODEL), "localhost", 8000, None)]
    assert "engine: embedded" in caplog.text and "flags-ignored" not in caplog.text
    assert "dequantized" not in caplog.text  # only the plan knows, and the load says


def test_embedded_engine_beside_a_host_reports_the_hosts_flags(cli, fake_host, embedded_starts, caplog):
    words = ["--backend", "transformers", "--trust_remote_code", "--tp_size=2", "--config", "a.yaml"]
    assert cli("serve", "example", *words, "--host", "127.0.0.1", "--port", 9).exit_code == 0
    assert embedded_starts == [(str(EXAMPLE_MODEL), "127.0.0.1", 9, None)]
    assert "ignores TensorRT-LLM's flags: --trust_remote_code, --config, --tp_size" in caplog.text


def test_a_native_host_gets_a_view_that_asks_for_no_fp8_cache(fake_host, tmp_path, monkeypatch):
    make_native(fake_host, "1.4.0rc1")
    install_gpu(fake_host, "12.0")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    source = made("dense-vlm-recipe")
    words = json.loads(subprocess.run([*SERVE, source], input="", capture_output=True).stdout)["words"]
    view = Path(words[0])
    assert view.name == source.name and view.is_relative_to(tmp_path) and "--enable_chunked_prefill" in words
    assert (view / "model.safetensors").samefile(source / "model.safetensors")
    assert open_checkpoint(source).metadata.kv_cache == "FP8" and not open_checkpoint(view).metadata.kv_cache
