"""The options that name where a checkpoint is to run."""

from collections.abc import Callable
from typing import Any

import click

from ..findings import Qwen35Error
from ..hosts.gpus import parse_gpu
from ..hosts.options.values import Backend
from ..hosts.releases import Release
from .options import Command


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
