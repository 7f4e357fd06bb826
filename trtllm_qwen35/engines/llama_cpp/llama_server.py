"""The `llama-server` on the PATH."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from ...findings import Finding, error, first_few, warning
from ...hosts.options.file import OptionsFile
from ...hosts.options.values import KV, Key

PROGRAM = "llama-server"
INSTALL = "conda install -c conda-forge 'llama.cpp>=9222'"
# conda-forge's builds all call themselves version 1, so we tell a build's age by this option. It is the
# newest one in build 9222, which we test.
_SIGN_OF_AGE = "draft-mtp"
SAFE_PROMPT_CACHE = 9279
"""Earlier builds abort when a prompt equals the tokens that a slot holds, as after a one-token reply.

They step back by one token to get logits, and a recurrent state can't step back.
"""
# These options count as taken. llama.cpp's own parsers follow the chat template, and it always splits long
# prompts.
_TAKEN = {
    *((key,) for key in (
        "backend", "enable_chunked_prefill", "max_batch_size", "max_num_tokens", "max_seq_len",
        "model_kwargs", "pipeline_parallel_size", "reasoning_parser", "revision", "tensor_parallel_size",
        "tool_parser",
    )),
    (KV, "dtype"),
    (KV, "enable_block_reuse"),
}  # fmt: skip
_TAKEN_AS_FLAGS = {("chat_template",), ("config",)}
CORS_ORIGINS = "--cors-origins"
# We pass each of these flags to a build that has it, unless the user has set one of its variables.
_DEFAULTS = {
    (CORS_ORIGINS, "localhost"): ("LLAMA_ARG_CORS_ORIGINS",),
    ("--offline",): ("LLAMA_OFFLINE", "LLAMA_ARG_OFFLINE"),
    ("--metrics",): ("LLAMA_ARG_ENDPOINT_METRICS",),
}


def find_program() -> str | None:
    return shutil.which(PROGRAM)


def _answer_to(flag: str) -> str:
    """Returns what the program prints for a flag such as --help, and nothing if it fails."""
    try:
        done = subprocess.run([PROGRAM, flag], capture_output=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return (done.stdout + done.stderr).decode(errors="replace")


def known_flags() -> set[str]:
    return set(re.findall(r"--[\w-]+", _answer_to("--help")))


def default_flags(known: set[str]) -> Iterator[str]:
    for words, variables in _DEFAULTS.items():
        if words[0] in known and not any(variable in os.environ for variable in variables):
            yield from words


def gpu_names() -> list[str]:
    """Returns the GPUs' names, leaving out accelerators such as BLAS that have no memory of their own."""
    return re.findall(r"^ +(\w+): .* \([1-9]\d* MiB, \d+ MiB free\)", _answer_to("--list-devices"), re.M)


@functools.cache
def _build_of(program: Path) -> int:
    words = " ".join(file.name for file in program.parents[1].glob("conda-meta/llama.cpp-*"))
    found = re.search(r"(?:llama\.cpp-|version: |build )(\d{4,})\b", words + _answer_to("--version"))
    return int(found[1]) if found else 0


def build_number() -> int:
    """Returns llama.cpp's build number, or 0 if unknown. conda-forge has it only in the package's name."""
    return _build_of(Path(program)) if (program := find_program()) else 0


def why_unusable() -> Finding | None:
    program = find_program()
    if program is None:
        return error("llama-cpp-missing", f"there is no {PROGRAM} on the PATH", INSTALL)
    try:
        done = subprocess.run([program, "--help"], capture_output=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError) as cause:
        return error("llama-cpp-missing", f"{PROGRAM} can't be run: {cause}", INSTALL, program)
    if _SIGN_OF_AGE.encode() not in done.stdout:
        message = f"this {PROGRAM} is too old: it may lack Qwen3.5, or the scales of NVFP4"
        return error("llama-cpp-missing", message, INSTALL, program, forceable=True)
    return None


def ignored_options(file: OptionsFile, flags: dict[Key, object]) -> Iterator[Finding]:
    cache = file.get(KV)
    keys: list[Key] = [(str(key),) for key in file.values if key != KV]
    keys += [(KV, str(key)) for key in cache] if isinstance(cache, dict) else []
    keys += [key for key, value in flags.items() if value is not None and key not in _TAKEN_AS_FLAGS]
    if ignored := [".".join(key) for key in dict.fromkeys(keys) if key not in _TAKEN]:
        message = f"llama.cpp has nothing for these, and ignores them: {first_few(ignored, 12)}"
        yield warning("flags-ignored", message, "leave them out; set llama.cpp's own as LLAMA_ARG_ variables")
