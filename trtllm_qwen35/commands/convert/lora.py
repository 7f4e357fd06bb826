"""`convert ADAPTER OUT --base BASE`: the base model with a LoRA adapter merged in."""

import contextlib
import os
import re
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ...checkpoint import open_checkpoint
from ...checkpoint.adapter import adapted, read_adapter
from ...checkpoint.chat_template import TEMPLATE_FILE, find_template
from ...checkpoint.destination import check_destination
from ...checkpoint.files import find_folder
from ...checkpoint.tokenizer_files import has_tokenizer
from ...findings import Finding, first_few, note, refusal, warning
from ...formats import PLAIN, Linear
from .convert import write_converted
from .request import ConvertRequest

_TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt", "added_tokens.json",
    "special_tokens_map.json",
)  # fmt: skip
_GENERATION = re.compile(r"qwen3[._](\d+)-", re.IGNORECASE)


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


def _require_unquantized(linears: dict[str, Linear]) -> None:
    if quantized := [name for name, linear in linears.items() if linear.format is not PLAIN]:
        which = first_few(quantized, 1)
        message = f"an adapter can't be added to quantized weights, as the base's {which} are"
        raise refusal("adapter-invalid", message, "add --to bf16, or pass the BF16 model as --base")


def _other_generation(trained_on: str, base: str) -> Iterator[Finding]:
    """Qwen3.5 and its successors have equal shapes, so only their names tell them apart."""
    named, given = (_GENERATION.search(Path(name).name) for name in (trained_on, base))
    if named and given and named[1] != given[1]:
        message = f"the adapter was trained on {trained_on:.200}, and the base is named {Path(base).name}"
        yield warning("base-mismatch", message, "unless that is meant, pass the former as --base")


def merge_adapter(
    source: str | os.PathLike[str], out: Path, base_source: str | os.PathLike[str], request: ConvertRequest
) -> list[Finding]:
    folder, base = find_folder(source), open_checkpoint(base_source)
    adapter = read_adapter(folder, base.config)
    adapter = adapter.text_only() if request.text_only else adapter
    check_destination(folder, out)
    out = check_destination(base.folder, out)
    with _documents(base.folder, folder) as documents:
        checkpoint, linears = adapted(base, adapter, documents)
        if not request.dtype:
            _require_unquantized(linears)
        findings = write_converted(checkpoint, out, request, adapter.updates)
    message = f"the adapter changed {len(linears)} weights, and replaced {len(adapter.replacements)} tensors"
    findings = [finding.moved(str(documents), str(base.folder)) for finding in findings]
    words = ("trtllm-qwen35", "smoke", out, "--against", folder, "--base", base.folder)
    proof = note("converted", f"to prove the merge, run: {shlex.join(map(str, words))}")
    doubts = _other_generation(adapter.settings.base_model_name_or_path or "", os.fspath(base_source))
    return [*doubts, note("converted", message), *findings, proof]
