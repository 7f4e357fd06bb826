"""Arguments and options that commands share."""

import os
from collections.abc import Callable
from typing import Any

import click

from ..checkpoint.files import EXAMPLE_MODEL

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
