"""Tries each fix before it is printed: plans again with it, and adds what else it takes to pass."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import yaml

from ..changes import CLASSIC_RELEASE, ON_LLAMA_CPP, Change, together
from ..checkpoint import Checkpoint
from ..checkpoint.files import Json
from ..findings import Finding, Qwen35Error, Severity, any_of
from ..hosts.capabilities import capabilities_of
from ..hosts.options.values import PARALLEL_FLAGS, Backend, Key
from ..hosts.releases import Release
from ..planning.parsers import Parsers
from ..planning.target import Target
from .deployment import Deployment, ServingRequest, assess

NO_FIX = "no change of settings was found that passes: use another GPU, or another export of the model"
_MOST_TRIALS = 200
_MOST_CHANGES = 24
_MOST_ALTERNATIVES = 3
_LAST_RESORTS = (CLASSIC_RELEASE, ON_LLAMA_CPP)
# Its own fix says how to install the program.
_SEPARATE_STEPS = ("llama-cpp-missing",)
_SHORT_FLAGS = {key: flag for flag, key in PARALLEL_FLAGS.items()}

Steps = tuple[Change, ...]


def _with_option(values: Json, key: Key, text: str | None) -> None:
    """A section that loses its last option goes too, since the host rejects an empty one."""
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
    for name in named:  # the file may have these too, and then overrides the flag
        values.pop(name, None)
    parsers = Parsers(
        named.get("reasoning_parser", request.parsers.reasoning),
        named.get("tool_parser", request.parsers.tool),
    )
    request = replace(request, file=replace(request.file, values=values), flags=flags, parsers=parsers)
    if release := named.get("trtllm"):
        request, target = (
            replace(request, trtllm=release),
            replace(target, host=capabilities_of(Release.parse(release))),
        )
    if backend := named.get("backend"):
        target = replace(target, backend=Backend(backend))
    return request, replace(target, switches=replace(target.switches, **dict(change.switches)))


class _Trials(contextlib.ExitStack):
    def __init__(
        self, request: ServingRequest, checkpoint: Checkpoint, target: Target, first: Deployment
    ) -> None:
        super().__init__()
        self._request, self._checkpoint, self._target = request, checkpoint, target
        self._results: dict[Steps, Sequence[Finding] | None] = {(): first.findings}
        self._converted: dict[Release | None, Checkpoint] = {}
        # Such an error, as about a damaged file, has a fix of its own that no setting replaces.
        unrelated = (f.code for f in first.findings if f.severity is Severity.ERROR and not f.changes)
        self._unrelated = {*unrelated, *_SEPARATE_STEPS}

    def _copy_for(self, target: Target, step: Change) -> Checkpoint:
        from .convert.convert import preview
        from .convert.request import ConvertRequest

        if (release := target.host.release) not in self._converted:
            request = ConvertRequest(release=release, gpu=target.gpu, text_only=step.drops_vision)
            self._converted[release] = self.enter_context(preview(self._checkpoint, request))
        return self._converted[release]

    def _findings(self, steps: Steps) -> Sequence[Finding] | None:
        """None where the changes are refused outright, or the trials have run out."""
        if steps not in self._results and len(self._results) < _MOST_TRIALS:
            request, checkpoint, target = self._request, self._checkpoint, self._target
            try:
                for step in steps:
                    request, target = _changed(request, target, step)
                    checkpoint = self._copy_for(target, step) if step.converts else checkpoint
                self._results[steps] = assess(request, checkpoint, target).findings
            except Qwen35Error:
                self._results[steps] = None
        return self._results.get(steps)

    def completed(self, steps: Steps, goal: Finding) -> Steps | None:
        """These changes and those that it then takes to pass, if that rids the report of `goal`."""
        findings = self._findings(steps)
        if findings is None or len(steps) > _MOST_CHANGES:
            return None
        errors = [f for f in findings if f.severity is Severity.ERROR and f.code not in self._unrelated]
        if not errors:
            remains = any((f.code, f.severity) == (goal.code, goal.severity) and f.changes for f in findings)
            return None if remains else steps
        if any(f.message == goal.message for f in errors):
            return None
        # A converted copy is for one release, so the release changes before it or not at all.
        converted = any(step.converts for step in steps)
        # Leaving the host comes first, because it ends most other errors.
        first = next((f for f in errors if f.code == "gpu-unsupported"), errors[0])
        for change in first.changes:
            possible = change not in steps and not (converted and (change.converts or change.request))
            if possible and (whole := self.completed((*steps, change), goal)):
                return whole
        return None


def _as_typed(change: Change, request: ServingRequest) -> Change:
    """An option that came as a flag must change there."""
    if len(change.options) == 1 and not change.request:
        key, text = change.options[0]
        if len(key) == 1 and request.flags.get(key) is not None and text and text.isdecimal():
            return replace(change, text=f"--{_SHORT_FLAGS.get(key[0], key[0])} {text}")
    return change


def _passing(trials: _Trials, finding: Finding, request: ServingRequest) -> tuple[Change, ...]:
    def tried(changes: Iterable[Change]) -> Iterator[Change]:
        for change in changes:
            steps = trials.completed((change,), finding)
            if steps and ON_LLAMA_CPP in steps:  # the steps before it may be for the host alone
                steps = trials.completed((ON_LLAMA_CPP,), finding) or steps
            if steps:
                yield together(*(_as_typed(step, request) for step in steps))

    passing = list(islice(tried(finding.changes), _MOST_ALTERNATIVES))
    if not passing and finding.severity is Severity.ERROR:
        passing += islice(tried(_LAST_RESORTS), 1)
    return tuple(dict.fromkeys(passing))


def with_tried_fixes(request: ServingRequest, checkpoint: Checkpoint, target: Target) -> Deployment:
    """`assess`, with only those changes of settings as fixes that have been seen to pass."""
    deployment = assess(request, checkpoint, target)
    findings = list(deployment.findings)
    with _Trials(request, checkpoint, target, deployment) as trials:
        for index, finding in sorted(
            enumerate(findings), key=lambda pair: pair[1].severity is not Severity.ERROR
        ):
            if finding.changes and finding.severity is not Severity.NOTE:
                passing = _passing(trials, finding, request)
                nothing = NO_FIX if finding.severity is Severity.ERROR else ""
                findings[index] = replace(finding, fix=any_of(passing) or nothing, changes=passing)
    return replace(deployment, findings=tuple(findings))
