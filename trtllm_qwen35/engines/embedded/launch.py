"""`serve` on the embedded engine."""

from ...findings import log, logger, warning
from ...hosts.source import host_folder
from ..base import Launch

_TAKEN = ("--chat_template", "--reasoning_parser", "--tool_parser")
"""The host's flags that the embedded engine takes too. It parses replies whatever the last two say."""


def serve(launch: Launch) -> None:
    ignored = [flag for flag in launch.flag_names() if flag not in _TAKEN]
    why = "" if host_folder() else ", which is not installed"
    logger.info("engine: embedded (Transformers), not TensorRT-LLM%s", why)
    if ignored:
        message = f"the embedded engine ignores TensorRT-LLM's flags: {', '.join(ignored)}"
        log([warning("flags-ignored", message, "leave them out, or serve with TensorRT-LLM")])
    from .runtime import server

    server.serve(str(launch.request.source), launch.host, launch.port, launch.request.chat_template)
