"""Run TensorRT-LLM's real Python source on a CPU, with only its native code substituted.

Importing this package changes nothing. `install` patches torch for the whole process, so tests
call it in a child (see `process`). docs/host-rig.md says what the rig can and can't show.
"""

import importlib
import os
import sys
from pathlib import Path

from .config import configured, settings

__all__ = ["configured", "install", "settings"]

_PARTS = (
    "hooks", "stubs", "cuda", "mpi", "flashinfer", "ops", "triton_kernels", "kv_cache", "attention",
    "bindings", "graphs", "sampling", "executor", "torch_drift", "paged_attention", "autodeploy", "humming",
    "fused",
)  # fmt: skip
_PARTS_ON_A_GPU = (
    "gpu", "hooks", "stubs", "mpi", "flashinfer", "ops", "kv_cache", "attention", "bindings", "sampling",
    "executor", "torch_drift",
)  # fmt: skip
_installed: Path | None = None


def install(tree: str | os.PathLike) -> None:
    """Make `import tensorrt_llm` load the source in `tree`, the folder that holds that package."""
    global _installed
    tree = Path(tree).resolve()
    if _installed == tree:
        return
    if _installed or "tensorrt_llm" in sys.modules:
        raise RuntimeError("the rig must be installed once, before tensorrt_llm is imported")
    if not (tree / "tensorrt_llm" / "__init__.py").is_file():
        raise FileNotFoundError(f"no tensorrt_llm package in {tree}")
    _installed = tree

    os.environ["TRT_LLM_NO_LIB_INIT"] = "1"
    os.environ["TRITON_INTERPRET"] = "0" if settings.on_gpu else "1"
    sys.path.insert(0, str(tree))

    for part in _PARTS_ON_A_GPU if settings.on_gpu else _PARTS:
        importlib.import_module(f".{part}", __name__).install()
