from typing import Any

import click

from .common import checkpoint_argument, switch_options, target_options


@click.command()
@checkpoint_argument
@target_options
@click.option("--max_seq_len", type=click.IntRange(1), metavar="N", help="The context length that you want.")
@click.option("--mtp", type=click.IntRange(1, 16), metavar="N", help="Speculate N tokens with the MTP head.")
@click.option("--eagle3", metavar="DRAFT", help="Speculate with this EAGLE3 draft, a folder or a Hub id.")
@click.option(
    "--goal",
    type=click.Choice(["latency", "throughput"]),
    help="Tune for few users, or for many.  [default: a balance, with a long context]",
)
@switch_options
def recipe(ckpt: str, mtp: int | None, eagle3: str | None, goal: str | None, **given: Any) -> None:
    """Print a commented options file for CKPT that fits, with the command that serves it."""
    from ..commands.recipe import write_recipe
    from ..engines.requests import Goal, RecipeRequest, ServingRequest

    if mtp and eagle3:
        raise click.UsageError("--mtp and --eagle3 are two ways to speculate: pass one.")
    gpus, context = given["tp_size"], given["max_seq_len"]
    wanted = RecipeRequest(Goal(goal) if goal else None, gpus, context, mtp or 0, eagle3)
    request = ServingRequest(ckpt, given["backend"], given["gpu"], given["trtllm"])
    click.echo(write_recipe(request, wanted), nl=False)
