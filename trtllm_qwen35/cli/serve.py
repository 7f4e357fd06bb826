import click

from ..commands.serve import engines as serving
from ..hosts.options.values import Backend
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
@switch_options
def serve(words: tuple[str, ...], backend: str | None, host: str, port: int) -> None:
    """Serve CKPT over the OpenAI API.

    Where TensorRT-LLM is installed, this runs `check`, adds parsers and safe defaults, and runs
    `trtllm-serve` with all other flags. Elsewhere it runs the embedded engine.
    """
    word, flags = split_checkpoint(words)
    source = checkpoint_source(word)
    if backend == Backend.LLAMA_CPP.value:
        from ..commands.serve.llama_cpp import serve_with_llama_cpp

        flag_names(flags)  # no host will object to a mistyped one
        serve_with_llama_cpp(source, host, port, flag_values(flags))
    elif serving.uses_host(backend):
        from ..commands.serve.launch import prepare_launch

        added = prepare_launch(source, backend, flag_values(flags))
        serving.hand_over(source, backend, host, port, [*flags, *added])
    else:
        serving.serve_embedded(source, host, port, ignored=flag_names(flags))
