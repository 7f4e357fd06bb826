"""What users stored with a released main still works. That release is run from the repository's history."""

import os
import subprocess
import sys

import pytest

from tests.convert.helpers import largest_error
from tests.fixtures import REPOSITORY, made
from trtllm_qwen35 import check, open_checkpoint

RELEASED = "af302f7"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Runs a command of that release, and gives what it prints."""
    archive = subprocess.run(
        ["git", "archive", RELEASED, "trtllm_qwen35"], cwd=REPOSITORY, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"this clone lacks {RELEASED}")
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    # The start-up hook has imported today's package by then.
    script = f"""
import sys
for name in [name for name in sys.modules if name.startswith("trtllm_qwen35")]:
    del sys.modules[name]
from trtllm_qwen35 import cli
assert cli.__file__.startswith({str(folder)!r})
cli.main()
"""

    def run(*words):
        command = [sys.executable, "-c", script, *map(str, words)]
        return subprocess.check_output(
            command, cwd=folder, env=os.environ | {"TRTLLM_QWEN35": "0"}, text=True
        )

    return run


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("dense-vlm-recipe", []),
        ("moe-vlm-recipe", ["--text-only"]),
        ("dense-vlm-nvfp4-mlp", ["--trtllm", "1.3.0rc22"]),
    ],
)
def test_a_converted_checkpoint_opens_whole(released, tmp_path, name, flags):
    released("convert", made(name), tmp_path / "out", *flags)
    assert open_checkpoint(tmp_path / "out").findings == ()
    assert largest_error(tmp_path / "out", made(name)) < 1e-4


@pytest.mark.parametrize(
    ("trtllm", "backend", "more"),
    [("1.2.1", "pytorch", []), ("1.2.1", "_autodeploy", []), ("1.4.0rc1", "pytorch", ["--mtp", 3])],
)
def test_a_recipe_passes(released, tmp_path, trtllm, backend, more):
    folder, target = (
        made("dense-vlm-nvfp4-mlp"),
        ["--gpu", "rtx5090", "--trtllm", trtllm, "--backend", backend],
    )
    (tmp_path / "opts.yaml").write_text(released("recipe", folder, *target, *more))
    report = check(
        folder, config=tmp_path / "opts.yaml", gpu="rtx5090", trtllm=trtllm, backend=backend, strict=True
    )
    assert report.ok, str(report)
