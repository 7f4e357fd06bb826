import dataclasses
import sys
from typing import Any

import click

from ..commands.smoke import (
    API_KEY_VARIABLE,
    DEFAULT_LONG_PROMPT,
    DEFAULT_TIMEOUT,
    DEFAULT_WAIT,
    LONGEST_TIMEOUT,
)
from ..engines.embedded import DEFAULT_MAX_TOKENS, DEFAULT_PROMPT
from ..findings import printable
from .common import (
    checkpoint_argument,
    checkpoint_source,
    json_option,
    print_findings,
    print_json,
    switch_options,
)

_NEEDS = {
    **dict.fromkeys(("model", "timeout", "wait", "long_prompt", "parsers"), ("url",)),
    "tolerance": ("url", "against"),
    **dict.fromkeys(("text", "base"), ("against",)),
}
_FIGURES = ("reply", "agreements", "speed", "comparison")
_INCONCLUSIVE = 3


def _check_usage(options: dict[str, Any]) -> None:
    """An empty value is an unset shell variable, and must not quietly turn one test into another."""
    modes = [name for name in ("url", "against") if options[name] is not None]
    if len(modes) > 1:
        raise click.UsageError("--url and --against are two tests: pass one at a time.")
    if modes and not options[modes[0]]:
        raise click.UsageError(f"--{modes[0]} is empty.")
    source = click.get_current_context().get_parameter_source
    for name, needed in _NEEDS.items():
        if source(name) is click.core.ParameterSource.COMMANDLINE and not set(needed) & set(modes):
            raise click.UsageError(f"--{name} needs --{' or --'.join(needed)}.")


@click.command(context_settings={"show_default": True})
@checkpoint_argument
@click.option("--prompt", default=DEFAULT_PROMPT, help="The user's message.")
@click.option(
    "--max_tokens", type=click.IntRange(min=1), default=DEFAULT_MAX_TOKENS, help="The longest reply."
)
@click.option("--url", help=f"Test this OpenAI-compatible server. Its key goes in {API_KEY_VARIABLE}.")
@click.option(
    "--against",
    metavar="SOURCE",
    help="Test CKPT against the model that it was exported from, or the LoRA adapter that it merges.",
)
@click.option("--base", metavar="BASE", help="The model under that adapter, if not the one that it names.")
@click.option("--text", metavar="FILE", help="With --against, score this text in place of the built-in one.")
@click.option("--model", help="The server's name for the model, if not the first that it lists.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, LONGEST_TIMEOUT, min_open=True),
    default=DEFAULT_TIMEOUT,
    help="Seconds that one request may take.",
)
@click.option(
    "--wait",
    type=click.FloatRange(0, LONGEST_TIMEOUT),
    default=DEFAULT_WAIT,
    help="Seconds to wait for a server that is still starting, or 0 not to wait.",
)
@click.option(
    "--long_prompt",
    type=click.IntRange(min=0),
    default=DEFAULT_LONG_PROMPT,
    help="Tokens in the long prompt: at least the server's prefill chunk, or 0 for none.",
)
@click.option("--parsers/--no_parsers", default=True, help="Test the server's reasoning and tool parsers.")
@click.option(
    "--tolerance",
    type=click.FloatRange(0, min_open=True),
    default=1.0,
    help="Multiplies the limits of --url and --against.",
)
@json_option
@switch_options
def smoke(ckpt: str, as_json: bool, **options: Any) -> None:
    """Print CKPT's greedy reply to a prompt, or test a server or an export against a reference."""
    _check_usage(options)
    from ..commands.smoke.smoke import smoke as run

    for name in ("against", "base"):
        options[name] = options[name] and checkpoint_source(options[name])
    report = run(ckpt, **options)
    if as_json:
        figures = dataclasses.asdict(dataclasses.replace(report, findings=()))
        print_json(report.ok, report.findings, **{name: figures[name] for name in _FIGURES})
    else:
        for part in filter(None, (report.reply, *report.agreements, report.speed, report.comparison)):
            click.echo(printable(str(part)))
        print_findings(report.findings)
        if options["url"] or options["against"]:
            click.echo(f"smoke {report.verdict}")
    sys.exit(0 if report.ok else _INCONCLUSIVE if report.inconclusive else 1)
