import os
from typing import Any

import click

from ..api.media import DOMAINS_VARIABLE, PATH_VARIABLE
from .common import checkpoint_source, switch_options
from .host_flags import flag_names, flag_values, split_checkpoint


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
def serve(words: tuple[str, ...], backend: str | None, host: str, port: int, **allowed: Any) -> None:
    """Serve CKPT over OpenAI's and Anthropic's APIs.

    Where TensorRT-LLM is installed, this runs `check`, adds safe defaults, and runs
    `trtllm-serve` with all other flags. Elsewhere it runs the embedded engine.
    """
    from ..commands.serve import serve
    from ..engines.requests import ServingRequest

    word, flags = split_checkpoint(words)
    source = checkpoint_source(word)
    domains, folder = ",".join(allowed["allowed_media_domains"]), allowed["allowed_local_media_path"]
    media = {DOMAINS_VARIABLE: domains, PATH_VARIABLE: folder}
    os.environ.update({variable: value for variable, value in media.items() if value})
    request = ServingRequest.from_flags(source, backend, flag_values(flags))
    serve(request, host, port, flags, lambda: flag_names(flags))
