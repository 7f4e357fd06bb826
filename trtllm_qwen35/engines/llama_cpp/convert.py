"""`convert --to gguf`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gguf import GGML_QUANT_VERSION
from tqdm import tqdm

from ...checkpoint import Checkpoint
from ...checkpoint.arrays import Arrays, require_valid_scales
from ...checkpoint.destination import projector_name, staged_files
from ...checkpoint.files import no_collection
from ...checkpoint.names import patterns_of
from ...checks import weights
from ...findings import Finding, first_few, note, printable, size, stop_on_errors, warning
from ...formats import Format
from ...hosts.options.values import Backend
from ...planning.planner import plan_on
from ...planning.target import Target
from . import checks as llama_cpp
from .engine import LlamaCppEngine
from .kernels import GgufType
from .writer import projector, text_model
from .writer.tensor import Tensor
from .writer.vocabulary import add_vocabulary
from .writer.writing import Writer, is_written, padded, write_gguf

_HEADER_BYTES = 16 << 20


def _what_was_rounded(tensors: list[Tensor]) -> Iterator[Finding]:
    groups: dict[tuple[Format, GgufType, bool], list[tuple[str, float]]] = defaultdict(list)
    for tensor in tensors:
        if tensor.source and (error := tensor.rounding.relative):
            key = tensor.source.format, tensor.kind, tensor.rounding.keeps_codes
            groups[key].append((tensor.source.name, error))
    for (stored, kind, keeps_codes), found in groups.items():
        modules = first_few(patterns_of(name for name, _ in found), 6)
        rounded = "scales" if keeps_codes else "values"
        message = (
            f"{stored.name} is written as {kind.name}, with its {rounded} rounded: "
            f"the RMS error is {max(error for _, error in found):.3%} of a weight at most ({modules})"
        )
        if stored.bits == 4 and not keeps_codes:
            why = "no 4-bit GGUF type holds an activation order, AWQ's smoothing, or groups of this shape"
            fix = "a plain NVFP4 or INT4 export is half the size"
            yield warning("gguf-rounded", f"{message}; {why}", fix)
        else:
            yield note("gguf-rounded", message)


def _contents(
    checkpoint: Checkpoint, out: Path, text_only: bool
) -> tuple[dict[str, tuple[Writer, list[Tensor]]], list[Finding]]:
    """Returns the settings and tensors of each file, by its name. No weight is converted yet."""
    plan = plan_on(LlamaCppEngine(), checkpoint, Target(Backend.LLAMA_CPP))
    findings = [*weights.stored(plan), *weights.awq(plan), *llama_cpp.geometry(plan)]
    stop_on_errors(findings, force=plan.target.switches.force)
    if checkpoint.mtp:
        findings.append(note("not-converted", f"left out: the MTP head ({size(checkpoint.mtp.nbytes)})"))
    if text_only:
        checkpoint = replace(checkpoint, vision=None)

    arrays, text = Arrays(), Writer(None, text_model.architecture(checkpoint.config))
    require_valid_scales(checkpoint.all_linears(), arrays)
    text.add_name(printable(out.stem))
    text.add_quantization_version(GGML_QUANT_VERSION)
    text_model.add_text_settings(text, checkpoint)
    with no_collection():
        findings += add_vocabulary(text, checkpoint)
    files = {out.name: (text, list(text_model.text_tensors(checkpoint, arrays)))}
    if checkpoint.vision:
        tower = Writer(None, projector.ARCHITECTURE)
        projector.add_projector_settings(tower, checkpoint.vision)
        files[projector_name(out)] = (tower, list(projector.projector_tensors(checkpoint.vision, arrays)))
    return files, findings


def is_converted(checkpoint: Checkpoint, out: Path, *, text_only: bool) -> bool:
    """Compares existing files with the conversion, which takes about as long as converting."""
    files, _ = _contents(checkpoint, out, text_only)
    return all(is_written(writer, tensors, out.with_name(name)) for name, (writer, tensors) in files.items())


def convert_to_gguf(checkpoint: Checkpoint, out: Path, *, text_only: bool) -> list[Finding]:
    """Write `out`, and the vision tower beside it. Raises `Qwen35Error`, and then leaves nothing behind."""
    files, findings = _contents(checkpoint, out, text_only)
    every = [tensor for _, tensors in files.values() for tensor in tensors]
    total = sum(padded(tensor.nbytes) for tensor in every)
    with (
        staged_files(checkpoint.folder, out, list(files)[1:], total + _HEADER_BYTES) as folder,
        tqdm(desc="Converting", total=total, unit="B", unit_scale=True, mininterval=1) as progress,
    ):
        for name, (writer, tensors) in files.items():
            write_gguf(writer, tensors, folder / name, progress.update)
    written = " and ".join(str(out.with_name(name)) for name in files)
    return [*findings, *_what_was_rounded(every), note("converted", f"wrote {size(total)} to {written}")]
