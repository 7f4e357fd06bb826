"""Names that the host imports and Transformers has removed."""

import importlib
import re
import sys
from collections.abc import Callable
from typing import Any

from ...findings import Qwen35Error, refusal
from ..source import host_source
from .adapter import Adapter, Moment


def too_new(what: str) -> Qwen35Error:
    import transformers

    message = f"{what} with this TensorRT-LLM and Transformers {transformers.__version__}"
    fix = "install the Transformers that TensorRT-LLM asks for (`pip check` names it); Qwen3.5 runs on it too"
    return refusal("transformers-too-new", message, fix)


def _refusing(name: str) -> type:
    """Returns a stand-in that raises when called. It is a class, to suit annotations and assignments too."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise too_new(f"{name} was removed, so a model that needs it can't run")

    return type(name, (), {"__new__": refuse})


def _imports(file: str, module: str, name: str) -> bool:
    """Whether `file` has the import unindented. Hosts that expect it to fail have it inside a `try`."""
    names = r"(?:\([^)]*|(?:\\\n|[^\n])*)"
    return bool(re.search(rf"^from {re.escape(module)} import {names}\b{name}\b", host_source(file), re.M))


def _module(name: str) -> Any:
    if name == "transformers":
        # Importing this runs the package's module again, which drops whatever was set on the first copy.
        importlib.import_module("transformers.processing_utils")
    importlib.import_module(name)
    return sys.modules[name]


def removed(symbol: str, files: tuple[str, ...], successor: Callable[[], Any] | None = None) -> Adapter:
    """Returns the adapter for `symbol`, which the host imports in `files`. With no successor, use raises."""
    module, _, name = symbol.rpartition(".")

    def probe() -> bool:
        return any(_imports(file, module, name) for file in files) and not hasattr(_module(module), name)

    def adapt() -> str:
        setattr(_module(module), name, successor() if successor else _refusing(name))
        return "a stand-in does the same" if successor else "a stand-in raises if a model uses it"

    in_autodeploy = all("auto_deploy" in file for file in files)
    moment = Moment.BEFORE_AUTODEPLOY if in_autodeploy else Moment.BEFORE_HOST
    return Adapter(name, symbol, moment, probe, adapt)


def moved_to(module: str, name: str) -> Callable[[], Any]:
    return lambda: getattr(importlib.import_module(module), name)


def parameter_device(module: Any) -> Any:
    return next(module.parameters()).device


def parameter_dtype(module: Any) -> Any:
    dtypes = [parameter.dtype for parameter in module.parameters()]
    return next((dtype for dtype in dtypes if dtype.is_floating_point), dtypes[-1])
