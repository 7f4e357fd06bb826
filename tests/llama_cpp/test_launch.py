"""What `check` and `serve` say and do before llama-server runs."""

import os

import pytest

from tests.fixtures import edited, made
from trtllm_qwen35 import check, open_checkpoint
from trtllm_qwen35.checkpoint.cache import cache_folder
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL
from trtllm_qwen35.engines.llama_cpp.gguf_cache import cached_gguf
from trtllm_qwen35.engines.llama_cpp.launch import server_flags
from trtllm_qwen35.engines.selection import make_plan
from trtllm_qwen35.hosts.options.values import Backend
from trtllm_qwen35.planning.target import Target


def by_code(report):
    return {finding.code: finding for finding in report.findings}


@pytest.mark.parametrize(
    ("script", "words"), [(None, "there is no"), ("echo --model", "too old"), ("exit 127", "can't be run")]
)
def test_a_missing_old_or_broken_program_gets_the_command_that_installs_it(
    tmp_path, monkeypatch, script, words
):
    if script:
        (tmp_path / "llama-server").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "llama-server").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    report = check(EXAMPLE_MODEL, backend="llama.cpp")
    finding = by_code(report)["llama-cpp-missing"]
    assert not report.ok and words in finding.message and "conda-forge" in finding.fix
    assert check(EXAMPLE_MODEL, backend="llama.cpp", gpu="v100").ok  # which may be another machine


def test_an_old_gpu_is_pointed_to_llama_cpp():
    refused = by_code(check(EXAMPLE_MODEL, backend="pytorch", gpu="v100", trtllm="1.2.1"))["gpu-unsupported"]
    assert refused.fix == "--backend llama.cpp"
    assert "--backend llama.cpp" in by_code(check(EXAMPLE_MODEL, gpu="v100"))["slow-fallback"].fix


def test_check_predicts_the_types_and_the_size(tmp_path):
    report = check(made("moe-vlm-recipe"), backend="llama.cpp", gpu="v100")
    assert set(report.figures["kernels"]) == {"llama.cpp NVFP4", "llama.cpp Q8_0", "unquantized"}
    file = cached_gguf(open_checkpoint(made("moe-vlm-recipe")), vision=False)
    assert report.figures["memory"]["weights"] == pytest.approx(file.stat().st_size, rel=0.1)
    assert "gpu-offload-partial" in by_code(check(EXAMPLE_MODEL, backend="llama.cpp", gpu="sm70:1.5GiB"))


def test_a_checkpoint_is_converted_once_and_again_when_it_changes(tmp_path):
    folder = edited(EXAMPLE_MODEL, tmp_path / "model")
    first = cached_gguf(open_checkpoint(folder), vision=False)
    written = first.stat().st_mtime_ns
    assert cached_gguf(open_checkpoint(folder), vision=False).stat().st_mtime_ns == written
    os.utime(folder / "model.safetensors", (1, 1))
    second = cached_gguf(open_checkpoint(folder), vision=False)
    assert second != first and list(cache_folder("gguf").rglob("*.gguf")) == [second]


@pytest.mark.parametrize(
    ("version", "package", "is_on"),
    [(9278, None, False), (9279, None, True), (1, 9222, False), (1, 9300, True)],
)
def test_the_prompt_cache_is_on_from_the_build_that_mends_it(tmp_path, monkeypatch, version, package, is_on):
    for folder in ("bin", "conda-meta"):
        (tmp_path / folder).mkdir()
    if package:
        (tmp_path / "conda-meta" / f"llama.cpp-{package}-cpu_0.json").touch()
    (tmp_path / "bin" / "llama-server").write_text(
        f"#!/bin/sh\necho draft-mtp; echo 'version: {version} (3c585b3)' >&2\n"
    )
    (tmp_path / "bin" / "llama-server").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    plan = make_plan(open_checkpoint(EXAMPLE_MODEL), Target(Backend.LLAMA_CPP))
    assert ("--no-cache-prompt" not in server_flags(plan)) == is_on
    assert ("block-reuse" not in by_code(check(EXAMPLE_MODEL, backend="llama.cpp"))) == is_on
