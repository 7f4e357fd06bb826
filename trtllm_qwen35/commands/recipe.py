"""`recipe`: takes the engine's first candidate that passes `check`, and writes it out."""

import os
import shlex
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ..checkpoint import Checkpoint
from ..engines.base import Deployment, Tuner
from ..engines.requests import Parsers, RecipeRequest, ServingRequest
from ..engines.selection import select_engine
from ..findings import Finding, Qwen35Error, Severity, printable, refusal, size
from ..hosts.capabilities import ASSUMED_RELEASE, capabilities_of
from ..hosts.options.file import OptionsFile, parse_options
from ..hosts.options.values import Key
from ..planning.bandwidth import tokens_a_second
from ..planning.plan import Plan
from .check.summary import describe_target
from .deployment import assess, find_target, open_requested, read_style
from .fixes import check_deployment

FILE_NAME = "opts.yaml"
_SHORTEST_CONTEXT = 2048


class _Trial(NamedTuple):
    plan: Plan
    body: str
    request: ServingRequest
    errors: list[Finding]
    why_no_mtp: str = ""

    @property
    def context(self) -> int:
        return self.plan.target.options.max_seq_len or 0


def _errors(deployment: Deployment) -> list[Finding]:
    forced = deployment.plan.target.switches.force
    return [f for f in deployment.findings if f.severity is Severity.ERROR and not (forced and f.forceable)]


def _try(request: ServingRequest, plan: Plan, tuner: Tuner) -> _Trial:
    body = "\n".join(f"{line:<36}  # {why}" if why else line for line, why in tuner.lines(plan))
    request = replace(request, file=parse_options(body, FILE_NAME))
    return _Trial(plan, body, request, _errors(assess(request, plan.checkpoint, tuner.target)))


def _search(request: ServingRequest, checkpoint: Checkpoint, tuner: Tuner) -> _Trial:
    """Returns the first plan that holds the goal's context, or else the longest, on the fewest GPUs."""
    goal, failed, too_short = tuner.context_goal(checkpoint), [], []
    wanted = tuner.request.context
    for gpus in tuner.gpu_counts():
        passing, why_no_mtp = [], ""
        for plan in tuner.candidates(checkpoint, gpus):
            trial = _try(request, plan, tuner)
            if plan.loads_mtp and (trial.errors or trial.context < goal):
                why_no_mtp = trial.errors[0].message if trial.errors else "it leaves too little memory"
            elif not plan.loads_mtp:
                trial = trial._replace(why_no_mtp=why_no_mtp)
            if trial.errors:
                failed.append(trial)
            elif trial.context >= goal:
                return trial
            else:
                passing.append(trial)
        too_short += passing
        best = max(passing, key=lambda trial: trial.context, default=None)
        if best and not wanted and best.context >= _SHORTEST_CONTEXT:
            return best
        if best and wanted:
            break
        # More GPUs fix no error but `weights-too-large`.
        if not best and not any(f.code == "weights-too-large" for f in failed[-1].errors):
            break
    if too_short and wanted:
        tokens = max(trial.context for trial in too_short)
        message = f"a context of {wanted} tokens does not fit, and {tokens} do"
        raise refusal("context-too-long", message, f"--max_seq_len {tokens}")
    if too_short:
        return max(too_short, key=lambda trial: trial.context)
    nearest = min(failed, key=lambda trial: len(trial.errors))
    flags: dict[Key, object] = {("tensor_parallel_size",): nearest.plan.target.options.tp_size}
    deployment = check_deployment(replace(nearest.request, flags=flags), checkpoint, tuner.target)
    raise Qwen35Error(*map(_unplaced, _errors(deployment)))


def _unplaced(finding: Finding) -> Finding:
    return replace(finding, place="") if FILE_NAME in finding.place else finding


def _comment(text: str) -> str:
    """Makes YAML comments of `text`. It is escaped first, as YAML breaks lines at more than newlines."""
    return "\n".join(f"# {line}".rstrip() for line in printable(text).split("\n"))


def _figures(plan: Plan) -> Iterator[str]:
    yield f"The weights take {size(plan.memory.weights)} a GPU. Memory is computed, not measured."
    batch = plan.target.options.max_batch_size or 1
    alone, full = tokens_a_second(plan, 1), tokens_a_second(plan, batch)
    if alone and full:
        alone /= plan.target.options.tp_size if plan.target.options.attention_dp else 1
        drafts = ", if every draft is accepted" if plan.target.options.speculation else ""
        yield (
            f"An upper bound from memory bandwidth is {alone:,.0f} tokens a second for one user,\n"
            f"and {full:,.0f} in all with a full batch{drafts}."
        )


def _quoted(word: str) -> str:
    """A word that can't be printed on one line is spelled in bytes, as Bash and Zsh read `$'...'`."""
    if "\n" not in word and printable(word) == word:
        return shlex.quote(word)
    escaped = os.fsencode(word).decode("latin-1").encode("unicode_escape").decode()
    return "$'" + escaped.replace("'", r"\'") + "'"


def _command(deployment: Deployment) -> str:
    request, plan = deployment.request, deployment.plan
    program, backend = deployment.engine.command(plan), plan.target.backend.value
    command = [*program, os.fspath(request.source), "--backend", backend]
    command += ["--extra_llm_api_options", FILE_NAME, *request.parsers.flags()]
    return " ".join([*plan.target.switches.assignments(), *map(_quoted, command)])


def recipe_for(request: ServingRequest, checkpoint: Checkpoint, tuner: Tuner) -> str:
    style, _ = read_style(request, checkpoint.folder)
    parsers = tuner.parsers(style) if style else Parsers()
    trial = _search(replace(request, parsers=parsers), checkpoint, tuner)
    deployment, goal = check_deployment(trial.request, checkpoint, tuner.target), tuner.request.goal
    purpose = f", tuned for {goal.value}" if goal else ""
    lines = [f"{checkpoint.architecture} for {describe_target(deployment)}{purpose}.", *_figures(trial.plan)]
    if trial.why_no_mtp:
        lines += textwrap.wrap(f"MTP is off: {trial.why_no_mtp}.", 100)
    lines += [f"Save this as {FILE_NAME}, and run:", "", f"  {_command(deployment)}"]
    notable = [f for f in deployment.findings if f.severity is not Severity.NOTE or f.code == "not-checked"]
    if notable:
        lines += ["", *(str(_unplaced(finding)) for finding in notable)]
    header = _comment("\n".join(lines))
    return f"{header}\n\n{trial.body}\n"


def write_recipe(request: ServingRequest, wanted: RecipeRequest) -> str:
    """Raises `Qwen35Error` where no options would help."""
    target = find_target(replace(request, file=OptionsFile(FILE_NAME)))
    if target.host.release is None:
        request = replace(request, trtllm=ASSUMED_RELEASE.name)
        target = replace(target, host=capabilities_of(ASSUMED_RELEASE))
    tuner = select_engine(target).tuner(target, wanted)
    with open_requested(request) as checkpoint:
        return recipe_for(request, checkpoint, tuner)
