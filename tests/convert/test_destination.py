"""The source and existing files are never touched, and a failure leaves nothing that looks complete."""

import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from tests.fixtures import edited, made
from trtllm_qwen35 import Qwen35Error, open_checkpoint
from trtllm_qwen35.checkpoint.destination import staged
from trtllm_qwen35.engines.native.view import cached_view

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


def adapter_for(base, folder):
    module = "model.layers.0.mlp.down_proj"
    linear, name = open_checkpoint(base).tensors.linears[module], f"base_model.model.{module}"
    factors = {"A": torch.ones(1, linear.columns), "B": torch.ones(linear.rows, 1)}
    folder.mkdir()
    save_file(
        {f"{name}.lora_{k}.weight": v for k, v in factors.items()}, folder / "adapter_model.safetensors"
    )
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 1, "lora_alpha": 1}))
    return folder


def command_for(kind, tmp_path):
    """Returns the words of a `convert` that writes into the empty folder `place`."""
    (place := tmp_path / "place").mkdir()
    if kind == "lora":
        base = made("dense-vlm-bf16")
        return ["convert", adapter_for(base, tmp_path / "adapter"), place / "out", "--base", base]
    outs = {"new": [place / "out"], "existing": [place], "gguf": [place / "m.gguf", "--to", "gguf"]}
    return ["convert", "example", *outs[kind]]


@pytest.fixture
def disk(monkeypatch):
    """Records the inode of whatever is synced, and "rename" for each rename."""
    events, rename = [], Path.rename
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(Path, "rename", lambda *paths: events.append("rename") or rename(*paths))
    return events


def assert_durable(events, folder):
    before, after = events[: events.index("rename")], events[-events[::-1].index("rename") :]
    assert {path.stat().st_ino for path in folder.rglob("*") if not path.is_symlink()} <= set(before)
    assert events[-1] != "rename" and folder.stat().st_ino in after


@pytest.mark.parametrize("kind", ["new", "existing", "lora", "gguf"])
def test_files_are_synced_before_they_appear_and_their_folder_afterwards(cli, tmp_path, disk, kind):
    result = cli(*command_for(kind, tmp_path))
    assert result.exit_code == 0, result.output
    assert_durable(disk, tmp_path / "place")


def test_a_view_and_its_new_parents_are_synced(tmp_path, monkeypatch, disk):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    view = cached_view(made(NAME), "model")
    assert_durable(disk, view.parent)
    assert view.parents[1].stat().st_ino in disk


STOPPED = """
import os, pathlib, signal, sys
from trtllm_qwen35.cli import main
from trtllm_qwen35.engines.native.view import cached_view
real = {function}
def stopping(*arguments, **options):
    result = real(*arguments, **options)
    if "partial" in str(arguments[0]):
        signal.raise_signal(signal.SIGTERM)
    return result
{function} = stopping
cached_view(pathlib.Path(sys.argv[2]), "model") if sys.argv[1] == "view" else main()
"""


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        ("new", "pathlib.Path.mkdir"),
        ("new", "pathlib.Path.write_bytes"),
        ("existing", "pathlib.Path.rename"),
        ("gguf", "pathlib.Path.rename"),
        ("view", "pathlib.Path.symlink_to"),
        pytest.param("lora", "pathlib.Path.write_bytes", marks=pytest.mark.slow),
    ],
)
def test_sigterm_leaves_nothing(tmp_path, kind, function):
    words = ["view", made(NAME)] if kind == "view" else command_for(kind, tmp_path)
    (scratch := tmp_path / "scratch").mkdir()
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "TMPDIR": str(scratch)}
    child = subprocess.run([sys.executable, "-c", STOPPED.format(function=function), *words], env=variables)
    assert child.returncode == -signal.SIGTERM
    assert not [*tmp_path.glob("place/*"), *tmp_path.rglob("*partial"), *scratch.glob("trtllm-qwen35-*")]


def test_an_applications_own_signal_handler_stays(tmp_path):
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with staged(tmp_path / "out", 0):
            assert signal.getsignal(signal.SIGTERM) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize("name", ["n" * 250, "\u6a21" * 80, os.fsdecode(b"caf\xe9")], ids=range(3))
def test_every_name_that_the_file_system_takes(cli, tmp_path, name):
    assert cli("convert", "example", tmp_path / name).exit_code == 0
    assert cli("convert", "example", tmp_path / f"{name}.gguf", "--to", "gguf", "--text-only").exit_code == 0
    assert sorted(os.listdir(tmp_path)) == [name, f"{name}.gguf"]


@pytest.mark.parametrize(
    ("name", "flags"), [("n" * 256, []), ("n" * 250 + ".gguf", ["--to", "gguf"])], ids=range(2)
)
def test_a_name_that_is_too_long_for_the_output_or_its_vision_tower(cli, tmp_path, name, flags):
    result = cli("convert", "example", tmp_path / name, *flags)
    assert "fix: choose a shorter name" in result.output and "Converting" not in result.output
    assert os.listdir(tmp_path) == []
