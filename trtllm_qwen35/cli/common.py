"""The arguments, options and printing that commands share."""

import json
import os
from collections.abc import Callable, Iterable
from typing import Any

import click

from ..checkpoint.files import EXAMPLE_MODEL
from ..findings import Finding, Qwen35Error
from ..hosts.gpus import parse_gpu
from ..hosts.options.values import Backend
from ..hosts.releases import Release

Command = Callable[..., Any]

# Each flag's variable, the value that it sets, and its help.
_SWITCHES = {
    "--force": ("TRTLLM_QWEN35_FORCE", "1", "Go on despite an error, where that is possible."),
    "--vision": ("TRTLLM_QWEN35_VISION", "1", "Load the vision tower, and take images."),
    "--w4a4": ("TRTLLM_QWEN35_W4A4", "1", "On TensorRT-LLM, run weight-only NVFP4 with 4-bit activations."),
    "--no_humming": ("TRTLLM_QWEN35_HUMMING", "0", "Dequantize weights that only Humming has a kernel for."),
}


def checkpoint_source(word: str) -> str:
    """`example` names the bundled model, unless there is such a folder."""
    if not word:  # an unset shell variable, which as a path would mean the current folder
        raise click.UsageError("CKPT is empty: give a folder, a Hub id or `example`.")
    return str(EXAMPLE_MODEL) if word == "example" and not os.path.isdir(word) else word


checkpoint_argument = click.argument("ckpt", callback=lambda _ctx, _param, word: checkpoint_source(word))
json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")


def _set_switch(_: click.Context, parameter: click.Parameter, given: bool) -> None:
    if given:
        variable, value, _help = _SWITCHES[parameter.opts[0]]
        os.environ[variable] = value


def switch_options(command: Command) -> Command:
    """Each flag sets its environment variable, which is how a switch reaches the host's workers."""
    for flag, (variable, value, text) in reversed(_SWITCHES.items()):
        help_text = f"{text} Sets {variable}={value}."
        option = click.option(flag, is_flag=True, expose_value=False, callback=_set_switch, help=help_text)
        command = option(command)
    return command


def _parsed_by(parse: Callable[[str], object]) -> Callable[..., Any]:
    def validate(_context: click.Context, _parameter: click.Parameter, text: str | None) -> str | None:
        try:
            if text is not None:
                parse(text)
        except Qwen35Error as refused:
            raise click.BadParameter(f"{refused.findings[0].message}; {refused.findings[0].fix}") from None
        return text

    return validate


gpu_option = click.option(
    "--gpu",
    metavar="NAME",
    callback=_parsed_by(parse_gpu),
    help="Such as rtx5090, b200 or sm120:32GiB.  [default: the installed one]",
)
trtllm_option = click.option(
    "--trtllm",
    metavar="VERSION",
    callback=_parsed_by(Release.parse),
    help="A TensorRT-LLM release, such as 1.2.1, or latest.  [default: the installed one]",
)


def target_options(command: Command) -> Command:
    backends = click.Choice([backend.value for backend in Backend])
    backend = click.option("--backend", type=backends, help="[default: pytorch]")
    ranks = click.option(
        "--tp_size", "--tensor_parallel_size", type=click.IntRange(1, 4096), metavar="N", help="GPUs."
    )
    return backend(gpu_option(ranks(trtllm_option(command))))


def print_findings(findings: Iterable[Finding]) -> None:
    for finding in findings:
        click.echo(str(finding), err=True)


def print_json(ok: bool, findings: Iterable[Finding], **more: object) -> None:
    """The keys are public, so they are named here and not taken from the class."""
    listed = [
        {"code": f.code, "severity": f.severity.value, "message": f.message, "fix": f.fix, "place": f.place}
        for f in findings
    ]
    click.echo(json.dumps({"ok": ok, "findings": listed, **more}, indent=2))
