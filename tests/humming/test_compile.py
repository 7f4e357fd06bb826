"""Humming's real kernels build for each GPU. That needs a CUDA compiler, and no GPU."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.fixtures import REPOSITORY

from .compile import PRODUCTS

COMPILER = Path(sys.prefix, "overlays", "cuda")


@pytest.mark.slow
@pytest.mark.parametrize("sm", [75, 80, 86, 89, 90, 100, 103, 120, 121])
def test_every_format_compiles(sm, tmp_path, monkeypatch):
    if not COMPILER.is_dir():
        pytest.skip("the packages in tests/humming/requirements.txt are not installed")
    monkeypatch.setenv("PYTHONPATH", str(COMPILER))
    monkeypatch.setenv("HUMMING_CACHE_DIR", str(tmp_path))
    command = [sys.executable, "-m", "tests.humming.compile", str(sm)]
    binaries = [
        Path(line) for line in subprocess.check_output(command, cwd=REPOSITORY, text=True).splitlines()
    ]
    assert len(binaries) == 2 * len(PRODUCTS)
    assert all(
        file.is_relative_to(tmp_path) and file.read_bytes().startswith(b"\x7fELF") for file in binaries
    )
