"""Whether this host can serve the model at all."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from ....changes import CLASSIC_RELEASE, ON_PYTORCH
from ....checkpoint import metadata
from ....checkpoint.chat_template import TEMPLATE_FILE
from ....checkpoint.files import wrong_encoding
from ....findings import Finding, error
from ....hosts.options.values import Backend
from ....planning.plan import Plan
from ..traits import runs_own_model


def supported(plan: Plan) -> Iterator[Finding]:
    host = plan.target.host
    if not host.qwen3_next:
        message = f"{host} lacks the Qwen3-Next layers that Qwen3.5 runs on"
        yield error("host-unsupported", message, CLASSIC_RELEASE)
    if plan.target.backend is Backend.AUTODEPLOY and not host.autodeploy:
        yield error("autodeploy-missing", "this TensorRT-LLM has no AutoDeploy", ON_PYTORCH)


def byte_order_marks(plan: Plan) -> Iterator[Finding]:
    """We skip the mark that some editors write. Transformers and the host fail on it."""
    names = ["config.json", "tokenizer.json", "tokenizer_config.json"]
    if runs_own_model(plan.target):
        names += [metadata.FILE, TEMPLATE_FILE]
    for file in filter(Path.is_file, map(plan.checkpoint.folder.joinpath, names)):
        with file.open("rb") as stream:
            if stream.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                harm = "would put into each prompt" if file.name == TEMPLATE_FILE else "can't read"
                yield wrong_encoding(file, f"starts with a byte-order mark, which TensorRT-LLM {harm}")
