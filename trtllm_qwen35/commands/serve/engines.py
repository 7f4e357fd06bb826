"""Chooses the engine for `serve`, says which, and starts it."""

import os
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from typing import NoReturn

from ...api.media import MediaPolicy
from ...findings import Finding, Qwen35Error, log, logger, printable, refusal, warning
from ...hosts.options.values import Backend
from ...hosts.source import host_folder, is_native

HOST_COMMAND = "trtllm-serve"
EMBEDDED_FLAGS = ("--chat_template", "--reasoning_parser", "--tool_parser")
"""The host's flags that the embedded engine takes too. It parses replies whatever the last two say."""
_COMMAND_FIX = f"put {HOST_COMMAND} on PATH, or install TensorRT-LLM again"


def uses_host(backend: str | None) -> bool:
    """The host's backends differ by release, so it is the host that checks their names."""
    if backend == Backend.TRANSFORMERS.value:
        return False
    if host_folder() is not None:
        return True
    if backend is None:
        return False
    message = f"--backend {backend} needs TensorRT-LLM, which {sys.executable} does not have"
    fix = "install this package beside TensorRT-LLM, or pass --backend transformers for the embedded engine"
    raise refusal("host-missing", message, fix)


def check_media_policy(backend: str | None) -> None:
    """Only our own routes can keep to it."""
    is_theirs = backend == Backend.LLAMA_CPP.value or (backend != Backend.TRANSFORMERS.value and is_native())
    if MediaPolicy.from_environment() != MediaPolicy() and is_theirs:
        message = "this engine's own server reads media, and can't be limited to allowed domains or a folder"
        fix = "leave out --allowed_media_domains and --allowed_local_media_path, and limit it with a firewall"
        raise refusal("option-invalid", message, fix)


def host_command() -> str:
    # This environment's own comes first: another's would run without the start-up hook.
    program = shutil.which(HOST_COMMAND, path=sysconfig.get_path("scripts")) or shutil.which(HOST_COMMAND)
    if program is None:
        message = f"TensorRT-LLM is installed, but its {HOST_COMMAND} command was not found"
        raise refusal("host-command-missing", message, _COMMAND_FIX, host_folder())
    return program


def hand_over(source: str, backend: str | None, host: str, port: int, flags: Sequence[str]) -> NoReturn:
    """Become `trtllm-serve`, so that signals reach it and its exit status is ours."""
    program = host_command()
    chosen = ["--backend", backend] if backend else []
    command = [program, source, *chosen, "--host", host, "--port", str(port), *flags]
    logger.info("engine: TensorRT-LLM. Running %s", printable(shlex.join(command)))
    try:
        os.execv(program, command)
    except OSError as cause:
        message = f"{HOST_COMMAND} can't be run: {cause.strerror}"
        raise refusal("host-command-missing", message, _COMMAND_FIX, program) from cause


def why_embedded_cannot_serve() -> Finding | None:
    from ...backends.transformers.server import require_packages

    try:
        require_packages()
    except Qwen35Error as refused:
        return refused.findings[0]
    return None


def serve_embedded(
    source: str, host: str, port: int, chat_template: str | None, ignored: Sequence[str]
) -> None:
    why = "" if host_folder() else ", which is not installed"
    logger.info("engine: embedded (Transformers), not TensorRT-LLM%s", why)
    if ignored:
        message = f"the embedded engine ignores TensorRT-LLM's flags: {', '.join(ignored)}"
        log([warning("flags-ignored", message, "leave them out, or serve with TensorRT-LLM")])
    from ...backends.transformers.server import serve

    serve(source, host, port, chat_template)
