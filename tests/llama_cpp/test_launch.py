"""What `check` and `serve` say and do before llama-server runs."""

import os
from unittest import mock

import pytest
from click.testing import CliRunner

from tests.fixtures import edited, made
from trtllm_qwen35 import check, open_checkpoint
from trtllm_qwen35.checkpoint.cache import cache_folder
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL
from trtllm_qwen35.cli import main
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
        f"#!/bin/sh\necho $1 >> {tmp_path}/calls; echo draft-mtp; echo 'version: {version} (3c585b3)' >&2\n"
    )
    (tmp_path / "bin" / "llama-server").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    plan = make_plan(open_checkpoint(EXAMPLE_MODEL), Target(Backend.LLAMA_CPP))
    assert ("--no-cache-prompt" not in server_flags(plan)) == is_on
    assert ("block-reuse" not in by_code(check(EXAMPLE_MODEL, backend="llama.cpp"))) == is_on
    assert (tmp_path / "calls").read_text().split().count("--version") == 1


DEVICES = """Available devices:
  BLAS: MKL (0 MiB, 0 MiB free)
  CUDA0: Tesla V100 (SXM2) (16144 MiB, 15832 MiB free)
  CUDA1: Tesla V100 (SXM2) (16144 MiB, 15832 MiB free)
  CUDA2: Tesla V100 (SXM2) (16144 MiB, 0 MiB free)"""


@pytest.fixture
def launched(tmp_path, monkeypatch, caplog):
    """Runs `serve` beside a build whose help lists `has`. Returns llama-server's words, and the log."""

    def launch(*flags, has="--offline --metrics", **variables):
        program = tmp_path / "llama-server"
        program.write_text(
            f"#!/bin/sh\n[ $1 = --list-devices ] && echo '{DEVICES}' || echo 'draft-mtp {has}'\n"
        )
        program.chmod(0o755)
        caplog.clear()
        with mock.patch.dict(os.environ, variables, PATH=str(tmp_path)), mock.patch("os.execv") as execv:
            words = ["serve", "example", "--backend", "llama.cpp", *map(str, flags)]
            result = CliRunner().invoke(main, words, catch_exceptions=False)
        return " ".join(execv.call_args.args[1]) if execv.called else "", caplog.text + result.output

    return launch


def test_gpus_are_chosen_in_a_way_that_lets_the_rest_spill_to_the_cpu(launched):
    assert "--device CUDA0,CUDA1 " in launched("--tp_size", 2)[0]
    for command, _ in (
        launched(),
        launched("--tp_size", 4),
        launched("--tp_size", 2, LLAMA_ARG_DEVICE="CUDA2"),
    ):
        assert command and "--device" not in command and "--tensor-split" not in command


def test_a_build_that_can_refuse_foreign_origins_does_unless_the_user_names_some(launched):
    command, log = launched(has="--cors-origins ORIGINS --offline --metrics")
    assert "--cors-origins localhost --offline --metrics" in command and "server-exposed" not in log
    assert "--cors-origins" not in launched(has="--cors-origins", LLAMA_ARG_CORS_ORIGINS="*")[0]


def test_what_a_build_has_no_switch_for_is_said(launched):
    command, log = launched("--vision", has="")
    assert command and not {"--cors-origins", "--offline", "--metrics"} & set(command.split())
    assert "every web origin" in log and "any image URL" in log
    assert "image URL" not in launched()[1]
    assert "server-exposed" not in launched("--vision", LLAMA_API_KEY="secret")[1]


def test_a_chat_template_is_a_file_or_a_template(launched, tmp_path):
    file = tmp_path / "chat.jinja"
    command, log = launched("--chat_template", file)
    assert not command and "template-invalid" in log
    file.write_text("{{ 'Hi' }}")
    assert f"--chat-template-file {file}" in launched("--chat_template", file)[0]
    file.write_text("{{ 'Hi' }}", encoding="utf-8-sig")
    assert "--chat-template {{ 'Hi' }}" in launched("--chat_template", file)[0]


def test_a_chat_template_in_the_options_file_is_not_dropped_in_silence(launched, tmp_path):
    (tmp_path / "opts.yaml").write_text("chat_template: chat.jinja")
    assert "ignores them: chat_template\n" in launched("--config", tmp_path / "opts.yaml")[1].replace(
        " (", "\n"
    )
