"""The start-up hook: activates the extension when `tensorrt_llm` is imported.

`trtllm_qwen35.pth` calls `install` in every Python process, which is how MPI, Ray and multi-node
workers get the extension too. Until the host is imported, nothing is loaded but this file.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

HOST = "tensorrt_llm"
SERVER = f"{HOST}.serve.openai_server"
_started: "set[str]" = set()


def enabled() -> bool:
    return os.environ.get("TRTLLM_QWEN35", "").strip().lower() not in ("0", "false", "no", "off")


def _run(step: str) -> None:
    """Run `module:function` once. A failure of ours must not stop the host from serving others."""
    if not step or step in _started or not enabled():
        return
    # Marked first: a step imports modules which themselves call `register`.
    _started.add(step)
    from importlib import import_module

    module, _, function = step.partition(":")
    try:
        getattr(import_module(module, __package__), function)()
    except Exception:
        import logging

        logging.getLogger(__package__).exception("trtllm-qwen35 could not be activated")


# For each watched module: the step before its code runs, and the step after.
_MOMENTS = {
    HOST: (".hosts.adapters.table:adapt_transformers", ".engines.registration:register_pytorch"),
    f"{HOST}._torch.auto_deploy": (
        ".hosts.adapters.table:adapt_for_autodeploy",
        ".engines.registration:register_autodeploy",
    ),
    SERVER: ("", ".engines.trtllm.runtime.serving.registration:register_server"),
}


class _Loader:
    """Stands in for a watched module's loader until that module runs."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        # The module gets its real loader back, for importlib.resources and the like.
        module.__spec__.loader = module.__loader__ = self._loader
        before, after = _MOMENTS[module.__spec__.name]
        _run(before)
        self._loader.exec_module(module)
        _run(after)


class _Finder:
    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        # Another import hook may delegate back to us, as we do to it.
        if name not in _MOMENTS or name in self._searching or not enabled():
            return None
        self._searching.add(name)
        try:
            for finder in sys.meta_path:
                spec: Any = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec.loader)
                    return spec
            return None
        finally:
            self._searching.discard(name)


def installed() -> bool:
    return any(isinstance(finder, _Finder) for finder in sys.meta_path)


def install() -> None:
    if not installed():
        sys.meta_path.insert(0, _Finder())


def register() -> None:
    """Import TensorRT-LLM and register Qwen3.5 with it, as the start-up hook does. Idempotent."""
    install()
    __import__(HOST)
    # The hook has missed whatever was imported before it was installed.
    for name, steps in _MOMENTS.items():
        if name in sys.modules:
            for step in steps:
                _run(step)
