"""Patches the host's server when it is imported, and refuses to start one that can't have our routes."""

import functools

from .....findings import Qwen35Error, refusal
from .....hosts import patch_table
from .....hosts.patching import HOST_FIX, apply_at_import, missing
from .....hosts.source import is_native, missing_symbols

_CALLED = (
    "serve.openai_server:OpenAIServer._extract_metrics",
    "serve.responses_utils:get_steady_clock_now_in_seconds",
    "inputs.utils:load_video",
)


@functools.cache
def register_server() -> None:
    if not is_native():
        apply_at_import(patch_table.SERVER)


def no_routes(cause: str) -> Qwen35Error:
    message = f"our routes can't be added to this TensorRT-LLM's server: {cause}"
    return refusal("host-unsupported", message, HOST_FIX)


def require_routes() -> None:
    """The host's own routes would answer wrongly, so a server that can't have ours must not start."""
    if lacking := [*missing(patch_table.SERVER), *missing_symbols(_CALLED)]:
        raise no_routes(f"it lacks {', '.join(lacking)}")
    register_server()  # If that failed when the server was imported, it now raises.
