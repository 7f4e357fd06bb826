import subprocess
import sys
from pathlib import Path

import pytest

import trtllm_qwen35


def test_installed_command_prints_the_version():
    printed = subprocess.check_output(
        [Path(sys.executable).with_name("trtllm-qwen35"), "--version"], text=True
    )
    assert printed == f"trtllm-qwen35 {trtllm_qwen35.__version__}\n"


@pytest.mark.parametrize("command", [[], ["serve"], ["smoke"], ["selftest"]])
def test_help_imports_no_engine(command):
    words = [sys.executable, "-X", "importtime", "-m", "trtllm_qwen35", *command, "--help"]
    child = subprocess.run(words, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in child.stderr.splitlines()}
    assert child.stdout.startswith("Usage: trtllm-qwen35")
    assert "click" in imported and not imported & {"torch", "transformers", "tensorrt_llm"}


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["smok"], "No such command"),
        (["smoke"], "CKPT"),
        (["smoke", ""], "CKPT is empty"),
        (["smoke", "example", "--max_tokens", "0"], "--max_tokens"),
        (["serve"], "CKPT"),
        (["serve", "--tp_size", "2"], "CKPT"),
        (["serve", "--novel", "2", "example"], "Put CKPT before --novel"),
        (["serve", "example", "--port", "70000"], "--port"),
        (["serve", "example", "--prot", "80"], "--port"),
        (["serve", "example", "--tp_size"], "--tp_size"),
        (["serve", "example", "another"], "another"),
    ],
)
def test_usage_errors(cli, words, reason, monkeypatch):
    monkeypatch.setattr(
        "trtllm_qwen35.engines.embedded.runtime.server.serve",
        lambda *_, **__: pytest.fail("a server would start"),
    )
    result = cli(*words)
    assert result.exit_code == 2
    assert reason in result.stderr.partition("Error:")[2]
