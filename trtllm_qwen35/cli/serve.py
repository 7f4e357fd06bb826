import os

import click

from ..api.media import DOMAINS_VARIABLE, PATH_VARIABLE
from .host_flags import flag_names, flag_values, split_checkpoint
from .options import checkpoint_source, switch_options


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("words", metavar="CKPT [TRTLLM-SERVE FLAGS]", nargs=-1, type=click.UNPROCESSED)
@click.option(
    "--backend",
    metavar="NAME",
    help="A backend of TensorRT-LLM, such as pytorch; llama.cpp; or transformers for the embedded engine.",
)
@click.option("--host", default="localhost", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True)
@click.option(
    "--allowed_media_domains",
    metavar="NAMES",
    multiple=True,
    help=f"Hosts that requests may name images on, with commas between them. Sets {DOMAINS_VARIABLE}.",
)
@click.option(
    "--allowed_local_media_path",
    metavar="FOLDER",
    help=f"A folder that requests may name images in. Sets {PATH_VARIABLE}.",
)
@switch_options
def serve(
    words: tuple[str, ...],
    backend: str | None,
    host: str,
    port: int,
    allowed_media_domains: tuple[str, ...],
    allowed_local_media_path: str | None,
) -> None:
    """Serve CKPT over OpenAI's and Anthropic's APIs.

    Where TensorRT-LLM is installed, this runs `check`, adds safe defaults, and runs
    `trtllm-serve` with all other flags. Elsewhere it runs the embedded engine.
    """
    from ..commands.serve import serve
    from ..engines.requests import Parsers, ServingRequest

    word, flags = split_checkpoint(words)
    source = checkpoint_source(word)
    media = {DOMAINS_VARIABLE: ",".join(allowed_media_domains), PATH_VARIABLE: allowed_local_media_path}
    os.environ.update({variable: value for variable, value in media.items() if value})
    given = flag_values(flags)
    parsers = Parsers(given.get(("reasoning_parser",)), given.get(("tool_parser",)))
    request = ServingRequest(
        source,
        backend,
        flags=given,
        parsers=parsers,
        chat_template=given.get(("chat_template",)),
        assumes_host=False,
    )
    serve(request, host, port, flags, lambda: flag_names(flags))
