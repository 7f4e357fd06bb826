"""`serve` on TensorRT-LLM: the check, the flags that the user should have passed, and the handover."""

import copy
import os
import shlex
import shutil
import sys
import sysconfig
import tempfile
from typing import NoReturn

import yaml

from ...findings import Qwen35Error, Severity, log, logger, note, printable, refusal, stop_on_errors
from ...hosts.options.file import OptionsFile
from ...hosts.options.values import KV
from ...hosts.source import host_folder, is_native
from ...planning.plan import Plan
from ...planning.target import Switches
from ..base import Deployment, Launch, refuse_media_policy
from ..requests import Parsers
from .parsers import choose_parsers
from .request_options import RequestOption, request_options
from .traits import runs_own_model

HOST_COMMAND = "trtllm-serve"
_COMMAND_FIX = f"put {HOST_COMMAND} on PATH, or install TensorRT-LLM again"


def host_command() -> str:
    # This environment's own command comes first, since another's would run without the start-up hook.
    program = shutil.which(HOST_COMMAND, path=sysconfig.get_path("scripts")) or shutil.which(HOST_COMMAND)
    if program is None:
        message = f"TensorRT-LLM is installed, but its {HOST_COMMAND} command was not found"
        raise refusal("host-command-missing", message, _COMMAND_FIX, host_folder())
    return program


def _missing_parsers(deployment: Deployment) -> Parsers:
    request = deployment.request
    right = choose_parsers(deployment.style, deployment.plan.target.host) if deployment.style else Parsers()
    has_reasoning = request.parsers.reasoning or request.file.get("reasoning_parser")
    return Parsers(None if has_reasoning else right.reasoning, None if request.parsers.tool else right.tool)


def _request_option_flags(file: OptionsFile, plan: Plan) -> list[str]:
    """The host has no flags for these options, so it gets a copy of the user's file with them added."""
    values, wanted = copy.deepcopy(file.values), list(request_options(plan.target))
    if runs_own_model(plan.target):
        reason = "or it would be the model's type"
        wanted.append(RequestOption((KV, "mamba_ssm_cache_dtype"), plan.state.dtype, reason))
    for (*sections, name), value, reason in wanted:
        section = values.setdefault(sections[0], {}) if sections else values
        if isinstance(section, dict) and name not in section:
            section[name] = value
            log([note("default-applied", f"{name} is {value}, {reason}", f"set {name} to choose")])
    if values == file.values:
        return []
    with tempfile.NamedTemporaryFile("w", prefix="trtllm-qwen35-", suffix=".yaml", delete=False) as copied:
        yaml.safe_dump(values, copied)
    return ["--extra_llm_api_options", copied.name]  # If a flag is given twice, the last one counts.


def _checked_words(launch: Launch) -> tuple[str, list[str]]:
    """Returns the checkpoint to serve and the flags to add. Raises `Qwen35Error` unless the check passes.

    The force switch passes every error here, since a host may know more than we do. What can't
    work on our own model is refused again when it loads.
    """
    deployment: Deployment | None
    try:
        deployment = launch.check(launch.request.with_file())
    except Qwen35Error as refused:
        deployment, added, findings = None, [], refused.findings
    else:
        request, findings = deployment.request, deployment.findings
        safe = {key[-1]: value for key, value in request.flags.items() if key not in launch.request.flags}
        words = (f"--{name}" if value is True else f"--{name}={value}" for name, value in safe.items())
        added = [*_missing_parsers(deployment).flags(), *words]
        added += _request_option_flags(request.file, deployment.plan)
    if not Switches.from_environment().force:
        stop_on_errors(findings, force=False)
    # The load logs its own notes, but not the limits of the parser that we add.
    log(f for f in findings if f.severity is not Severity.NOTE or f.code == "reasoning-parser")
    return deployment.engine.served_source(deployment) if deployment else str(launch.request.source), added


def serve(launch: Launch) -> NoReturn:
    """Becomes `trtllm-serve`, so that signals reach it and its exit status is ours."""
    backend = launch.request.backend
    if host_folder() is None:
        message = f"--backend {backend} needs TensorRT-LLM, which {sys.executable} does not have"
        fix = "install this package beside TensorRT-LLM, or pass --backend transformers to serve without it"
        raise refusal("host-missing", message, fix)
    if is_native():
        refuse_media_policy()
    source, added = _checked_words(launch)
    command = [host_command(), source, *(["--backend", backend] if backend else [])]
    command += ["--host", launch.host, "--port", str(launch.port), *launch.words, *added]
    logger.info("engine: TensorRT-LLM. Running %s", printable(shlex.join(command)))
    try:
        os.execv(command[0], command)
    except OSError as cause:
        message = f"{HOST_COMMAND} can't be run: {cause.strerror}"
        raise refusal("host-command-missing", message, _COMMAND_FIX, command[0]) from cause
