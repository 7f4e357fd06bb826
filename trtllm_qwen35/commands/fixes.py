"""The whole check of a deployment. The errors' first fixes are tried once, together."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import replace

import yaml

from ..changes import Change, together
from ..checkpoint import Checkpoint
from ..checkpoint.files import Json
from ..engines.base import Deployment
from ..engines.requests import Parsers, ServingRequest
from ..findings import Finding, Qwen35Error, Severity, note
from ..hosts.capabilities import capabilities_of
from ..hosts.options.values import PARALLEL_FLAGS, Backend, Key
from ..hosts.releases import Release
from ..planning.target import Target
from .deployment import assess

_SHORT_FLAGS = {key: flag for flag, key in PARALLEL_FLAGS.items()}


def _with_option(values: Json, key: Key, text: str | None) -> None:
    """Sets or removes an option. A section that becomes empty goes too, since the host rejects one."""
    head, rest = key[0], key[1:]
    if not rest and text is not None:
        values[head] = yaml.safe_load(text)
    elif not rest:
        values.pop(head, None)
    else:
        section = values[head] = values[head] if isinstance(values.get(head), dict) else {}
        _with_option(section, rest, text)
        if not section:
            del values[head]


def _changed(request: ServingRequest, target: Target, change: Change) -> tuple[ServingRequest, Target]:
    values, flags, named = copy.deepcopy(request.file.values), dict(request.flags), dict(change.request)
    for key, text in change.options:
        _with_option(values, key, text)
        flags.pop(key, None)
    for name in named:  # The file may have these too, and would then override the flag.
        values.pop(name, None)
    parsers = Parsers(
        named.get("reasoning_parser", request.parsers.reasoning),
        named.get("tool_parser", request.parsers.tool),
    )
    request = replace(request, file=replace(request.file, values=values), flags=flags, parsers=parsers)
    if release := named.get("trtllm"):
        request = replace(request, trtllm=release)
        target = replace(target, host=capabilities_of(Release.parse(release)))
    if backend := named.get("backend"):
        target = replace(target, backend=Backend(backend))
    return request, replace(target, switches=replace(target.switches, **dict(change.switches)))


def _as_typed(change: Change, request: ServingRequest) -> Change:
    """Rewords a fix as a flag, if the user gave that option as a flag."""
    if len(change.options) == 1 and not change.request:
        key, text = change.options[0]
        if len(key) == 1 and request.flags.get(key) is not None and text and text.isdecimal():
            return replace(change, text=f"--{_SHORT_FLAGS.get(key[0], key[0])} {text}")
    return change


def _errors(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity is Severity.ERROR and finding.changes]


def _errors_after(
    change: Change, request: ServingRequest, checkpoint: Checkpoint, target: Target
) -> list[Finding]:
    request, target = _changed(request, target, change)
    if not change.converts:
        return _errors(assess(request, checkpoint, target).findings)
    from .convert.convert import preview
    from .convert.request import ConvertRequest

    conversion = ConvertRequest(release=target.host.release, gpu=target.gpu, text_only=change.drops_vision)
    with preview(checkpoint, conversion) as converted:
        return _errors(assess(request, converted, target).findings)


def _try_together(
    errors: list[Finding], request: ServingRequest, checkpoint: Checkpoint, target: Target
) -> Iterator[Finding]:
    first_fixes = [finding.changes[0] for finding in errors]
    # A fix that changes the engine ends the other errors that were the engine's, so it is tried alone.
    combined = together(*([fix for fix in first_fixes if fix.changes_engine][:1] or first_fixes))
    try:
        remaining = _errors_after(combined, request, checkpoint, target)
    except Qwen35Error as refused:
        remaining = list(refused.findings)
    if remaining:
        message = f"after `{combined.text}`, this would still fail: {remaining[0].message}"
        yield note("fixes-tried", message, remaining[0].fix)
    elif len(errors) > 1:
        yield note("fixes-tried", "this mends every error that a setting can mend", combined.text)


def check_deployment(request: ServingRequest, checkpoint: Checkpoint, target: Target) -> Deployment:
    deployment = assess(request, checkpoint, target)
    findings = [
        finding.with_changes(_as_typed(change, request) for change in finding.changes)
        for finding in (*deployment.findings, *deployment.engine.check_installation(request, target))
    ]
    if errors := _errors(findings):
        findings += _try_together(errors, request, checkpoint, target)
    return replace(deployment, findings=tuple(findings))
