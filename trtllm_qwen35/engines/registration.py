"""Decides what to register with the host that was just imported."""

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..checkpoint.config import qwen3_5_folder
from ..checkpoint.files import first_line
from ..findings import Qwen35Error, Severity, log, refusal
from ..hosts import patch_table
from ..hosts.adapters.table import adapt_export_patches
from ..hosts.capabilities import HostCapabilities
from ..hosts.patch_table import Patch, Scope
from ..hosts.patching import HOST_FIX, apply_at_import, missing, wrap_in_process
from ..hosts.source import is_native
from .autodeploy.routing import our_folder


def _refuse_qwen3_5(cause: str, original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> Any:
    if qwen3_5_folder(args[0] if args else kwargs.get("model"), kwargs.get("revision")):
        raise refusal("host-unsupported", f"Qwen3.5 can't be added to this TensorRT-LLM: {cause}", HOST_FIX)
    return original(llm, *args, **kwargs)


def _refuse_on_autodeploy(
    cause: str, original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any
) -> Any:
    if our_folder({**kwargs, "model": args[0]} if args else kwargs):
        message = f"Qwen3.5 can't be added to this TensorRT-LLM's AutoDeploy: {cause}"
        raise refusal("host-unsupported", message, "use --backend pytorch")
    return original(llm, *args, **kwargs)


def _why_unregistered(engine: str, patches: Sequence[Patch]) -> str:
    """Registers an engine. If that fails, other models go on as they were, and this names the cause."""
    if lacking := missing(patch for patch in patches if patch.wrapper or patch.scope is Scope.SUBCLASS):
        return f"it lacks {', '.join(lacking)}"
    try:
        importlib.import_module(f".{engine}.runtime.registry", __package__).register_all()
        apply_at_import(patches)
    except Exception as error:
        return f"{type(error).__name__}: {first_line(error)}"
    return ""


def patches_for(host: HostCapabilities) -> list[Patch]:
    if host.native:
        return list(patch_table.NATIVE)
    return [*patch_table.PYTORCH, *patch_table.SERVER, *(patch_table.AUTODEPLOY if host.autodeploy else ())]


def register_pytorch() -> None:
    if is_native():  # Its own model serves without these, so each that is missing is only reported.
        for patch in patch_table.NATIVE:
            try:
                apply_at_import([patch])
            except Qwen35Error as refused:
                log(replace(finding, severity=Severity.WARNING, fix="") for finding in refused.findings)
    elif cause := _why_unregistered("classic", patch_table.PYTORCH):
        wrap_in_process("BaseLLM.__init__", functools.partial(_refuse_qwen3_5, cause))


def register_autodeploy() -> None:
    adapt_export_patches()
    if cause := _why_unregistered("autodeploy", patch_table.AUTODEPLOY):
        wrap_in_process("LLM.__init__", functools.partial(_refuse_on_autodeploy, cause))
