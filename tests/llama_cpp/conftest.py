import os
import shutil
import sys
from pathlib import Path

import pytest

INSTALLED = Path(sys.prefix) / "llama.cpp" / "bin"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def llama_server(monkeypatch):
    """The real program, on the PATH."""
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{INSTALLED}")
    monkeypatch.setenv("LLAMA_ARG_THREADS", "1")  # its threads spin, and the tests share the cores
    return shutil.which("llama-server") or pytest.skip("llama.cpp is not installed")
