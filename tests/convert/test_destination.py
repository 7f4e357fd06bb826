"""The source and existing files are never touched, and a failure leaves nothing that looks complete."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.fixtures import edited, made
from trtllm_qwen35 import Qwen35Error
from trtllm_qwen35.checkpoint.destination import staged

from .helpers import contents, convert

NAME = "dense-text-fp8"
KILLED_AT_THE_LAST_FILE = """
import os, pathlib, signal
from trtllm_qwen35.cli import main
write = pathlib.Path.write_bytes
die = lambda: os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path.write_bytes = lambda path, data: die() if path.name == "config.json" else write(path, data)
main()
"""


def test_out_must_be_new_or_empty_and_outside_the_source(cli, tmp_path):
    source = edited(made(NAME), tmp_path / "in")
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / ".keep").write_text("mine")
    (tmp_path / "link").symlink_to(source)
    before = contents(tmp_path)
    for out in (
        source,
        source / "new",
        tmp_path / "link" / "new",
        tmp_path / "full",
        tmp_path / "full" / ".keep",
    ):
        result = cli("convert", source, out)
        assert result.exit_code == 1 and "output-invalid" in result.output
    assert "output-unwritable" in cli("convert", source, tmp_path / "full" / ".keep" / "below").output
    assert cli("convert", source, "").exit_code == 2
    assert contents(tmp_path) == before and not (source / "new").exists()


@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_run_leaves_no_checkpoint_and_the_next_run_cleans_up(tmp_path, exists):
    out = tmp_path / "place" / "out"
    if exists:
        out.mkdir(parents=True)
    child = subprocess.run([sys.executable, "-c", KILLED_AT_THE_LAST_FILE, "convert", made(NAME), out])
    assert child.returncode == -signal.SIGKILL
    assert list(tmp_path.rglob("*.safetensors")) and not list(tmp_path.rglob("config.json"))
    assert out.exists() == exists and not list(out.glob("[!.]*"))
    convert(made(NAME), out)
    assert os.listdir(out.parent) == ["out"]
    assert contents(out) == contents(convert(made(NAME), tmp_path / "whole"))


def test_space_is_checked_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
    with pytest.raises(Qwen35Error, match=r"disk-full.*needs \d\.\d MiB, and 1.0 MiB are free"):
        convert(made(NAME), tmp_path / "out")
    assert os.listdir(tmp_path) == []


def test_a_write_that_fails_midway_leaves_nothing(tmp_path):
    child = subprocess.run(
        [sys.executable, "-B", "-m", "trtllm_qwen35", "convert", made(NAME), tmp_path / "out"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)),
        capture_output=True,
        text=True,
    )
    assert child.returncode == 1 and "error[output-unwritable]" in child.stderr
    assert "Traceback" not in child.stderr and os.listdir(tmp_path) == []


def test_a_second_run_leaves_a_running_one_alone(tmp_path):
    with staged(tmp_path / "out", 0) as folder:
        (folder / "first").write_text("kept")
        with pytest.raises(Qwen35Error, match="another convert"):
            convert(made(NAME), tmp_path / "out")
    assert contents(tmp_path) == {"out/first": b"kept"}


def test_file_systems_without_a_kernel_copy(tmp_path, monkeypatch):
    whole = contents(convert(made(NAME), tmp_path / "whole"))

    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "copy_file_range", refuse, raising=False)
    assert contents(convert(made(NAME), tmp_path / "out")) == whole
