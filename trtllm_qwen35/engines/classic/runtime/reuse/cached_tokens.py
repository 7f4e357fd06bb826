"""Host fault, in 1.2.0rc1: a result does not say how many of its prompt's tokens were reused."""

import functools
from collections.abc import Callable
from typing import Any

from .....hosts.patching import wrap_in_process
from .....hosts.source import host_source


def note_cached_tokens(request: Any, count: int) -> None:
    """The host sends `py_result` with each response. A paused request keeps its first count."""
    vars(request.py_result).setdefault("qwen35_cached_tokens", count)


def _read(original: Callable[..., Any], result: Any, response: Any) -> Any:
    sent = getattr(getattr(response, "result", None), "_py_result", None)
    result.cached_tokens = getattr(sent, "qwen35_cached_tokens", 0)
    return original(result, response)


@functools.cache
def pass_on_cached_tokens() -> None:
    if "self.cached_tokens" not in host_source("executor/result.py"):
        wrap_in_process("GenerationResultBase._handle_response", _read)
