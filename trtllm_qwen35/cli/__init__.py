"""The `trtllm-qwen35` command. Commands import their engines when they run, so `--help` is instant."""

from typing import Any

import click

from .. import __version__
from ..checkpoint.files import unreadable
from ..findings import Qwen35Error
from .check import check
from .convert import convert
from .recipe import recipe
from .selftest import selftest
from .serve import serve
from .smoke import smoke


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Qwen35Error as refused:
            click.echo(str(refused), err=True)
            ctx.exit(1)
        except OSError as cause:
            if cause.filename is None:
                raise
            click.echo(str(unreadable(cause)), err=True)
            ctx.exit(1)


@click.group(cls=_Group, commands=[check, convert, recipe, selftest, serve, smoke])
@click.version_option(__version__, prog_name="trtllm-qwen35", message="%(prog)s %(version)s")
def main() -> None:
    """Serve Qwen3.5 checkpoints on NVIDIA TensorRT-LLM.

    CKPT is a folder, a Hub id, or `example` for the bundled example model.

    Exit status: 0 fine, 1 problems found, 2 usage.
    """
