"""Before `serve` hands over: the check, and the flags that the user should have passed."""

import copy
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import yaml

from ...checks.speculation import SAVE_STATE
from ...findings import Finding, Qwen35Error, Severity, log, note, stop_on_errors
from ...hosts.options.file import OptionsFile, read_options
from ...hosts.options.values import Backend, Key
from ...planning.defaults import fitting_batch_size, fitting_memory_fraction
from ...planning.kv_cache import why_no_fp8
from ...planning.native_requests import request_options
from ...planning.parsers import Parsers, choose_parsers
from ...planning.plan import Plan
from ...planning.target import Switches
from ..deployment import Deployment, ServingRequest, assess, find_target, open_requested
from ..fixes import with_tried_fixes


def _missing_parsers(request: ServingRequest, deployment: Deployment) -> Parsers:
    right = choose_parsers(deployment.style, deployment.plan.target.host) if deployment.style else Parsers()
    has_reasoning = request.parsers.reasoning or request.file.get("reasoning_parser")
    return Parsers(None if has_reasoning else right.reasoning, None if request.parsers.tool else right.tool)


def _can_chunk(request: ServingRequest, plan: Plan) -> bool:
    target, options = plan.target, plan.target.options
    if options.chunked_prefill or request.file.get("enable_chunked_prefill") is not None:
        return False
    if target.backend is not Backend.PYTORCH or not (target.host.chunked_prefill_flag and target.can_chunk):
        return False
    # Our model would take a 16-bit cache instead, but not against the user's own choice.
    keeps_fp8 = plan.fp8_kv_cache and (target.native or options.kv_dtype == "fp8")
    chunked = replace(target, options=replace(options, chunked_prefill=True))
    return options.speculation != SAVE_STATE and not (keeps_fp8 and why_no_fp8(chunked))


def _safe_defaults(request: ServingRequest, plan: Plan) -> Iterator[tuple[Key, object]]:
    if plan.target.native:  # a classic host gets these as it loads
        for default in (*fitting_batch_size(plan), *fitting_memory_fraction(plan)):
            if request.file.get(*default.key) is None and default.key not in request.flags:
                yield default.key, default.value
    if _can_chunk(request, plan):
        yield ("enable_chunked_prefill",), True


def _request_option_flags(file: OptionsFile, plan: Plan) -> list[str]:
    """The host has no flags for these options, so it gets a copy of the user's file with them added."""
    values = copy.deepcopy(file.values)
    for (*sections, name), value, reason in request_options(plan.target):
        section = values.get(sections[0]) if sections else values
        if isinstance(section, dict) and name not in section:
            section[name] = value
            log([note("default-applied", f"{name} is {value}, {reason}", f"set {name} to choose")])
    if values == file.values:
        return []
    with tempfile.NamedTemporaryFile("w", prefix="trtllm-qwen35-", suffix=".yaml", delete=False) as copied:
        yaml.safe_dump(values, copied)
    return ["--extra_llm_api_options", copied.name]  # Of a flag that is given twice, the last counts.


def serving_request(source: str, backend: str | None, given: dict[Key, str]) -> ServingRequest:
    config = given.get(("config",))
    file = read_options(Path(config)) if config else OptionsFile()
    return ServingRequest(
        source,
        backend or (None if file.get("backend") else Backend.PYTORCH.value),
        file=file,
        flags=given,
        parsers=Parsers(given.get(("reasoning_parser",)), given.get(("tool_parser",))),
        chat_template=given.get(("chat_template",)),
    )


def _check_with_additions(request: ServingRequest) -> tuple[list[str], tuple[Finding, ...]]:
    target = find_target(request)
    with open_requested(request) as checkpoint:
        as_given = assess(request, checkpoint, target)
        parsers, defaults = _missing_parsers(request, as_given), dict(_safe_defaults(request, as_given.plan))
        request = replace(request, flags=request.flags | defaults)
        findings = with_tried_fixes(request, checkpoint, target).findings
    words = (f"--{key[-1]}" if value is True else f"--{key[-1]}={value}" for key, value in defaults.items())
    return [*parsers.flags(), *words, *_request_option_flags(request.file, as_given.plan)], findings


def prepare_launch(source: str, backend: str | None, given: dict[Key, str]) -> list[str]:
    """The flags to add to those `given`. Raises `Qwen35Error` unless the check passes.

    The force switch passes every error here, since a host may know more than we do. What can't
    work on our own model is refused again when it loads.
    """
    try:
        added, findings = _check_with_additions(serving_request(source, backend, given))
    except Qwen35Error as refused:
        added, findings = [], refused.findings
    if not Switches.from_environment().force:
        stop_on_errors(findings, force=False)
    # The load logs its own notes, but not the limits of the parser that we add.
    log(f for f in findings if f.severity is not Severity.NOTE or f.code == "reasoning-parser")
    return added
