"""Decides what to register with the host that was just imported."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

from ..checkpoint.config import qwen3_5_folder
from ..checkpoint.files import first_line
from ..findings import refusal
from ..hosts import patch_table
from ..hosts.adapters.table import adapt_export_patches
from ..hosts.patch_table import BackendPatches, Patch
from ..hosts.patching import wrap
from ..hosts.source import AUTODEPLOY, HOST, is_native, missing_symbols
from .autodeploy.routing import our_folder


def _refuse_qwen3_5(cause: str, original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> Any:
    if qwen3_5_folder(args[0] if args else kwargs.get("model"), kwargs.get("revision")):
        fix = "use TensorRT-LLM 1.2.1, or 1.3.0rc9 or later"
        raise refusal("host-unsupported", f"Qwen3.5 can't be added to this TensorRT-LLM: {cause}", fix)
    return original(llm, *args, **kwargs)


def _apply(patches: Iterable[Patch]) -> None:
    """Imports every wrapper first, so that a failure leaves the host as it was."""
    wanted = [p for p in patches if p.wrapper and not (p.later_hosts_only and missing_symbols([p.symbol]))]
    wrappers = {p.symbol: pkgutil.resolve_name(f"{__package__}.{p.wrapper}") for p in wanted}
    for symbol, wrapper in wrappers.items():
        owner, _, name = symbol.rpartition(".")
        wrap(pkgutil.resolve_name(f"{HOST}.{owner}"), name, wrapper)


def _why_unregistered(backend: str, table: BackendPatches) -> str:
    """Register a backend. If that fails, other models go on as they were, and this names the cause."""
    if missing := missing_symbols(table.required):
        return f"it lacks {', '.join(missing)}"
    try:
        importlib.import_module(f".{backend}.registry", __package__).register_all()
        _apply(table.patches)
    except Exception as error:
        return f"{type(error).__name__}: {first_line(error)}"
    return ""


def register_pytorch() -> None:
    if is_native():
        from .native import register_native

        register_native()
    elif cause := _why_unregistered("pytorch", patch_table.PYTORCH):
        base = importlib.import_module(f"{HOST}.llmapi.llm").BaseLLM
        wrap(base, "__init__", functools.partial(_refuse_qwen3_5, cause))


@functools.cache
def register_server() -> None:
    if not is_native():
        _apply(patch_table.SERVER.patches)


def require_routes() -> None:
    """The host's own routes would answer wrongly, so a server that can't have ours must not start."""
    if missing := missing_symbols(patch_table.SERVER.required):
        message = f"our routes can't be added to this TensorRT-LLM's server: it lacks {', '.join(missing)}"
        raise refusal("host-unsupported", message, "use TensorRT-LLM 1.2.1, or 1.3.0rc9 or later")
    register_server()  # If that failed when the server was imported, it now raises.


def _refuse_on_autodeploy(
    cause: str, original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any
) -> Any:
    if our_folder({**kwargs, "model": args[0]} if args else kwargs):
        message = f"Qwen3.5 can't be added to this TensorRT-LLM's AutoDeploy: {cause}"
        raise refusal("host-unsupported", message, "use --backend pytorch")
    return original(llm, *args, **kwargs)


def register_autodeploy() -> None:
    adapt_export_patches()
    if cause := _why_unregistered("autodeploy", patch_table.AUTODEPLOY):
        llm = importlib.import_module(f"{AUTODEPLOY}.llm").LLM
        wrap(llm, "__init__", functools.partial(_refuse_on_autodeploy, cause))
