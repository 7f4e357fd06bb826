"""`trtllm-qwen35 convert`."""

from pathlib import Path

import click

from ..checkpoint.destination import unwinding_on_signals
from .common import checkpoint_argument, checkpoint_source, switch_options

_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


@click.command()
@checkpoint_argument
@click.argument("out")
@click.option(
    "--to",
    type=click.Choice([*_DTYPES, "gguf"]),
    help="Dequantize every weight to this type, or write the file OUT for llama.cpp.",
)
@click.option("--base", metavar="BASE", help="CKPT is a LoRA adapter: merge it into this model.")
@click.option("--text-only", is_flag=True, help="Leave out the vision tower and the MTP head.")
@click.option("--trtllm", metavar="VERSION", help="Write what this TensorRT-LLM release loads.")
@click.option("--gpu", metavar="GPU", help="Dequantize what this GPU has no kernel for, as in h100.")
@switch_options
def convert(
    ckpt: str,
    out: str,
    to: str | None,
    base: str | None,
    text_only: bool,
    trtllm: str | None,
    gpu: str | None,
) -> None:
    """Write a clean, standard copy of a checkpoint to the new folder OUT.

    Without --to, --base, --trtllm or --gpu, no weight changes its value.
    """
    from ..commands.convert import convert_checkpoint
    from ..commands.convert.lora import merge_adapter
    from ..commands.convert.request import ConvertRequest
    from ..hosts.gpus import parse_gpu
    from ..hosts.releases import Release

    click.get_current_context().with_resource(unwinding_on_signals())  # It has temporary folders too.
    if not out:  # an unset shell variable, which as a path would mean the current folder
        raise click.UsageError("OUT is empty: name a new folder.")
    if to == "gguf":
        if base is not None:
            raise click.UsageError("Merge the adapter first, and convert the result --to gguf.")
        if trtllm or gpu:
            raise click.UsageError("--to gguf writes one file for every GPU: leave out --trtllm and --gpu.")
        if not out.endswith(".gguf"):
            raise click.UsageError("With --to gguf, OUT is a file whose name ends with .gguf.")
        from ..checkpoint import open_checkpoint
        from ..engines.llama_cpp.convert import convert_to_gguf

        for finding in convert_to_gguf(open_checkpoint(ckpt), Path(out), text_only=text_only):
            click.echo(str(finding))
        return
    release = None if trtllm is None else Release.parse(trtllm)
    card = None if gpu is None else parse_gpu(gpu)
    request = ConvertRequest(_DTYPES.get(to or ""), text_only, release, card)
    if base is None:
        findings = convert_checkpoint(ckpt, Path(out), request)
    else:
        findings = merge_adapter(ckpt, Path(out), checkpoint_source(base), request)
    for finding in findings:
        click.echo(str(finding))
