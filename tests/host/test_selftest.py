"""The `selftest` command, whose `trtllm-serve` is the host's own on the rig."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from tests.host import releases
from tests.host.rig.process import environment
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL


@pytest.mark.slow
def test_both_backends_and_mtp_pass(tree, tmp_path):
    shim, rig = tmp_path / "trtllm-serve", shlex.join([sys.executable, "-m", "tests.host.rig", str(tree)])
    shim.write_text(f'#!/bin/sh\nexec {rig} "$@"\n')
    shim.chmod(0o755)
    # The only other process that imports the host is the one that lists the adapters.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif 'trtllm_qwen35.commands.check.environment' in sys.orig_argv:\n    "
        f"from tests.host import rig; rig.install({str(tree)!r})"
    )
    paths = {"PYTHONPATH": f"{tmp_path}:{tree}", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = [sys.executable, "-m", "trtllm_qwen35", "selftest"]
    done = subprocess.run(command, env=environment(env=paths), stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    assert done.returncode == 0
    report, count = (
        " ".join(done.stdout.split()),
        len(json.loads((EXAMPLE_MODEL / "answers.json").read_text())),
    )
    for run in ("pytorch backend", "pytorch, unfused", "pytorch with MTP", "_autodeploy backend"):
        assert f"{run} {count} of {count} answers right smoke passed" in report
    assert report.count("ms a token") == 4 and report.count("prompt tokens were reused") >= 3
    assert report.count("long prompt:") == 4 and "long-prompt-refused" not in report
    for fact in (f"TensorRT-LLM {tree.name}", "active in a child", "selftest passed"):
        assert fact in report
    assert ("model types: adapted" in report) == releases.has_own_qwen3_next_config(tree)
