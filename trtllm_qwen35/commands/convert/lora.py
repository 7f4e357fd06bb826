"""`convert ADAPTER OUT --base BASE`: the base model with a LoRA adapter merged in."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...checkpoint import Checkpoint, open_checkpoint
from ...checkpoint.adapter import Adapter, Update, misfit, read_adapter
from ...checkpoint.chat_template import TEMPLATE_FILE, find_template
from ...checkpoint.checkpoint import describe
from ...checkpoint.config import with_overrides
from ...checkpoint.destination import check_destination
from ...checkpoint.files import find_folder
from ...checkpoint.layout import EMBEDDING, LM_HEAD
from ...checkpoint.names import canonical
from ...checkpoint.shards import read_headers
from ...checkpoint.tokenizer_files import has_tokenizer
from ...findings import Finding, Qwen35Error, first_few, note, refusal
from ...formats import PLAIN, Linear, QuantizedEmbedding
from ...formats.plain import as_linear
from .convert import write_converted
from .request import ConvertRequest

_TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt", "added_tokens.json",
    "special_tokens_map.json",
)  # fmt: skip
_EMBEDDING_MODULE, _HEAD_WEIGHT = EMBEDDING.removesuffix(".weight"), f"{LM_HEAD}.weight"


@contextlib.contextmanager
def _documents(base: Path, adapter: Path) -> Iterator[Path]:
    """A folder of the base's small files, with the adapter's tokenizer and template where it has them."""
    files = {file.name: file for file in base.iterdir() if not file.name.startswith("adapter_")}
    if has_tokenizer(adapter):
        files = {name: file for name, file in files.items() if name not in _TOKENIZER_FILES}
        files |= {name: adapter / name for name in _TOKENIZER_FILES if (adapter / name).is_file()}
    template = find_template(adapter) or find_template(base)
    with tempfile.TemporaryDirectory(prefix="trtllm-qwen35-") as scratch:
        for name, file in files.items():
            if name != TEMPLATE_FILE and not name.endswith(".safetensors"):
                Path(scratch, name).symlink_to(file)
        if template:
            Path(scratch, TEMPLATE_FILE).write_text(template, encoding="utf-8")
        yield Path(scratch)


def _module_of(name: str) -> str:
    """What is replaced as a whole: a weight with its scales, or all of a layer's experts."""
    stem, experts, _ = name.partition(".experts.")
    return stem + experts if experts else name.rpartition(".")[0]


def _with_replacements(base: Checkpoint, adapter: Adapter, folder: Path) -> Checkpoint:
    replacements, touched = dict(adapter.replacements), {*adapter.updates, *adapter.replacements}
    # In training, a tied head and embedding part ways as soon as PEFT wraps either, unless it is told not to.
    if base.config.tie_word_embeddings and _HEAD_WEIGHT not in replacements:
        embedding_changed = (
            touched & {EMBEDDING, _EMBEDDING_MODULE} and not adapter.settings.ensure_weight_tying
        )
        if LM_HEAD in touched or embedding_changed:
            if isinstance(base.tensors.plain[EMBEDDING], QuantizedEmbedding):
                message = "the adapter unties the base's embedding, which is quantized"
                raise refusal("adapter-invalid", message, "pass the BF16 model as --base")
            saved_whole = replacements.get(EMBEDDING) if _EMBEDDING_MODULE in adapter.updates else None
            replacements[_HEAD_WEIGHT] = (saved_whole or base.tensors.plain[EMBEDDING])._replace(
                name=_HEAD_WEIGHT
            )
    replaced = {_module_of(name) for name in replacements if not name.endswith(("bias", "A_log"))}
    kept = [
        tensor
        for tensor in read_headers(base.folder)
        if (name := canonical(tensor.name)) not in replacements
        and (_module_of(name) not in replaced or name.endswith("bias"))
    ]
    raw_config = base.raw_config
    if embedding := replacements.get(EMBEDDING):  # training may have added tokens
        raw_config = with_overrides(raw_config, {"vocab_size": embedding.shape[0]})
    try:
        merged = describe(folder, raw_config, [*kept, *replacements.values()])
    except Qwen35Error as refused:
        raise misfit(refused.findings[0].message, base.folder) from None
    if merged.tensors.findings and not base.tensors.findings:
        raise misfit(merged.tensors.findings[0].message, base.folder)
    return replace(merged, findings=base.findings, shards=base.shards)


def _require_fit(checkpoint: Checkpoint, updates: dict[str, Update], request: ConvertRequest) -> None:
    linears: dict[str, Linear] = {linear.name: linear for linear in checkpoint.all_linears()}
    linears[_EMBEDDING_MODULE] = as_linear(_EMBEDDING_MODULE, checkpoint.tensors.plain[EMBEDDING])
    for part in filter(None, (checkpoint.vision, checkpoint.mtp)):
        linears |= part.linears
    for name, update in updates.items():
        if name not in linears:
            raise misfit(f"the base has no {name}", update.a.file)
        if update.experts == 1 and update.shape != (linears[name].rows, linears[name].columns):
            raise misfit(f"{update.a} and {update.b} are not for {linears[name].weight}", update.a.file)
    quantized = [name for name in updates if linears[name].format is not PLAIN]
    if quantized and not request.dtype:
        message = (
            f"an adapter can't be added to quantized weights, as the base's {first_few(quantized, 1)} are"
        )
        raise refusal("adapter-invalid", message, "add --to bf16, or pass the BF16 model as --base")


def merge_adapter(
    source: str | os.PathLike[str], out: Path, base_source: str | os.PathLike[str], request: ConvertRequest
) -> list[Finding]:
    folder, base = find_folder(source), open_checkpoint(base_source)
    adapter = read_adapter(folder, base.config)
    check_destination(folder, out)
    out = check_destination(base.folder, out)
    updates = {
        n: u for n, u in adapter.updates.items() if not (request.text_only and n.startswith("visual."))
    }
    with _documents(base.folder, folder) as documents:
        checkpoint = _with_replacements(base, adapter, documents)
        _require_fit(checkpoint, updates, request)
        findings = write_converted(checkpoint, out, request, updates)
    message = f"the adapter changed {len(updates)} weights, and replaced {len(adapter.replacements)} tensors"
    return [note("converted", message), *(f.moved(str(documents), str(base.folder)) for f in findings)]
