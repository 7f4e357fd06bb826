from typing import Any

import click

from .common import checkpoint_source, json_option, print_json, switch_options, target_options


@click.command()
@click.argument("ckpt", required=False)
@click.option(
    "--config", "--extra_llm_api_options", metavar="YAML", help="The file that trtllm-serve will get."
)
@target_options
@click.option("--reasoning_parser", metavar="NAME", help="The one that trtllm-serve will get.")
@click.option("--tool_parser", metavar="NAME", help="The one that trtllm-serve will get.")
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@json_option
@switch_options
def check(ckpt: str | None, as_json: bool, **settings: Any) -> None:
    """Say whether CKPT will work, and if not, the fix.

    Without CKPT, describe this installation. Where TensorRT-LLM is installed, also list what is patched in
    it.
    """
    from ..commands.check.check import check

    if ckpt is None and any(value for name, value in settings.items() if name != "strict"):
        raise click.UsageError("These options need a CKPT.")
    report = check(None if ckpt is None else checkpoint_source(ckpt), **settings)
    if as_json:
        print_json(report.ok, report.findings, **report.figures)
    else:
        click.echo(str(report))
    click.get_current_context().exit(0 if report.ok else 1)
