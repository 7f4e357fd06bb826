"""Tiny checkpoints written by other quantizers' own code, each with its oracle (see tests.fixtures)."""

import functools
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from tests.fixtures.cache import REPOSITORY, fingerprint

HERE = Path(__file__).parent
LIBRARIES = Path(sys.prefix) / "overlays" / "quantizers"
OTHERS = (
    "dense-vlm-qwen_fp8",
    "moe-vlm-qwen_fp8",
    "dense-vlm-ct_nvfp4",
    "moe-text-ct_nvfp4",
    "dense-text-ct_nvfp4a16",
    "dense-text-ct_fp8",
    "dense-vlm-ct_fp8_dynamic",
    "dense-text-ct_fp8_block",
    "dense-vlm-ct_mixed",
    "dense-text-ct_int4",
    "moe-text-ct_int4_asym",
    "dense-vlm-awq",
    "moe-text-awq",
    "dense-text-gptq",
    "dense-text-gptq_act_order",
    "moe-vlm-gptq",
    "moe-text-ct_w8a8",
    "dense-text-ct_int_mixed",
    "dense-vlm-auto_round",
    "moe-text-auto_round_asym",
)


def with_libraries(module: str, *arguments: object) -> None:
    """Runs a module under Transformers 5 with the quantizers, and without the code under test."""
    if not LIBRARIES.is_dir():
        pytest.skip("the quantizers in tests/formats/requirements.txt are not installed")
    child = subprocess.run(
        [sys.executable, "-m", f"{__package__}.{module}", *map(str, arguments)],
        cwd=REPOSITORY,
        env=os.environ | {"PYTHONPATH": str(LIBRARIES), "TRTLLM_QWEN35": "0"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert child.returncode == 0, child.stdout[-4000:]


@functools.cache
def _built() -> Path:
    inputs = [(HERE / name).read_bytes() for name in ("build.py", "requirements.txt")]
    digest = hashlib.sha256(b"".join([*inputs, repr((OTHERS, fingerprint())).encode()])).hexdigest()[:16]
    folder = Path(sys.prefix) / "test-checkpoints" / f"others-{digest}"
    folder.parent.mkdir(exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.is_dir():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            with_libraries("build", partial, *OTHERS)
            partial.rename(folder)
    return folder


def other(name: str) -> Path:
    assert name in OTHERS
    return _built() / name
