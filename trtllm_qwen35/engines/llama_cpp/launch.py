"""`serve --backend llama.cpp`: translates our flags into llama-server's."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from ...checkpoint.chat_template import given_template
from ...checkpoint.destination import projector_name
from ...checkpoint.files import find_folder
from ...findings import Finding, Severity, log, logger, printable, refusal, stop_on_errors, warning
from ...planning.plan import Plan
from ...planning.target import Switches
from ..base import Launch, refuse_media_policy
from ..requests import ServingRequest
from . import llama_server
from .gguf_cache import cached_gguf
from .slots import plan_slots

# The last two save the memory of states that would never be used.
NO_PROMPT_CACHE = ("--no-cache-prompt", "--cache-ram", "0", "--ctx-checkpoints", "0")


def server_flags(plan: Plan) -> Iterator[str]:
    options, slots = plan.target.options, plan_slots(plan)
    yield from ("--parallel", str(slots.count), "--ctx-size", str(slots.count * slots.context))
    yield from ("--batch-size", str(options.max_num_tokens))
    # By default llama-server takes every GPU. --tensor-split would stop it from moving what doesn't fit to
    # the CPU.
    gpus = options.tp_size * options.pp_size
    if gpus > 1 and "LLAMA_ARG_DEVICE" not in os.environ and len(names := llama_server.gpu_names()) > gpus:
        yield from ("--device", ",".join(names[:gpus]))
    if options.kv_dtype == "fp8":
        yield from ("--cache-type-k", "q8_0", "--cache-type-v", "q8_0")
    if not plan.reuses_prefixes:
        yield from NO_PROMPT_CACHE


def _file_flags(request: ServingRequest, plan: Plan) -> Iterator[str]:
    model = cached_gguf(plan.checkpoint, vision=plan.loads_vision)
    yield from ("--model", str(model))
    if plan.loads_vision:
        yield from ("--mmproj", str(model.with_name(projector_name(model))))
    if given := request.chat_template:
        template = given_template(given)
        # llama-server would put a file's byte-order mark into every prompt.
        is_plain_file = os.path.isfile(given) and Path(given).read_bytes() == template.encode()
        yield from ("--chat-template-file", given) if is_plain_file else ("--chat-template", template)


def _exposures(plan: Plan, known_flags: set[str]) -> Iterator[Finding]:
    """Yields a warning for each exposure that this build can't switch off, unless an API key is set."""
    if os.environ.get("LLAMA_API_KEY"):
        return
    key = "set LLAMA_API_KEY to a secret, and give it to your clients"
    if llama_server.CORS_ORIGINS not in known_flags:
        message = "this llama-server answers every web origin, so any page in your browser can use it"
        fix = f"{key}; or install a build with {llama_server.CORS_ORIGINS}"
        yield warning("server-exposed", message, fix)
    if plan.loads_vision:
        message = "llama-server fetches any image URL that a request names, and has no switch against that"
        yield warning("server-exposed", message, f"{key}; or use --backend transformers")


def serve(launch: Launch) -> NoReturn:
    """Becomes llama-server, so that signals reach it and its exit status is ours."""
    launch.flag_names()  # This raises for a mistyped flag, since no host will.
    refuse_media_policy()
    request, force = launch.request.with_file(), Switches.from_environment().force
    source, revision = str(request.source), request.get("revision")
    stop_on_errors(filter(None, [llama_server.why_unusable()]), force=force)
    deployment = launch.check(replace(request, source=find_folder(source, revision and str(revision))))
    stop_on_errors(deployment.findings, force=force)
    log(finding for finding in deployment.findings if finding.severity is not Severity.NOTE)

    program = llama_server.find_program() or llama_server.PROGRAM
    command = [program, *_file_flags(request, deployment.plan), *server_flags(deployment.plan)]
    known_flags = llama_server.known_flags()
    log(_exposures(deployment.plan, known_flags))
    command += llama_server.default_flags(known_flags)
    # llama-server splits an alias at commas.
    command += ["--alias", source.replace(",", "_"), "--host", launch.host, "--port", str(launch.port)]
    logger.info("engine: llama.cpp. Running %s", printable(shlex.join(command)))
    try:
        os.execv(program, command)
    except OSError as cause:
        message = f"{llama_server.PROGRAM} can't be run: {cause.strerror}"
        raise refusal("llama-cpp-missing", message, llama_server.INSTALL, program) from cause
