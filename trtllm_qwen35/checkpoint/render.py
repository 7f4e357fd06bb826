"""Renders chat templates. This is a script, which `chat_template` runs in a process that can be stopped."""

import contextlib
import functools
import json
import re
import time
from typing import Any

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

from trtllm_qwen35.isolation import answer_calls

MEMORY_LIMIT = 1 << 30
# Transformers' tag for the tokens to train on. It renders its content as it is.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


def _raise(message: str) -> None:
    raise ValueError(message)


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> Template:
    """The environment is the one that Transformers gives templates."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals.update(raise_exception=_raise, strftime_now=time.strftime)
    untagged = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), template)
    return sandbox.from_string(untagged)


def render(template: str, variables: dict[str, Any]) -> str:
    return _compiled(template).render(variables)


if __name__ == "__main__":
    with contextlib.suppress(ImportError, ValueError, OSError):  # not every system has this limit
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT, MEMORY_LIMIT))
    answer_calls(render)
