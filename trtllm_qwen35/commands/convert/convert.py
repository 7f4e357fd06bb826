"""Plans a conversion in full, and only then writes it."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from ...checkpoint import Checkpoint, open_checkpoint, read_checkpoint
from ...checkpoint.adapter import Update
from ...checkpoint.destination import check_destination, staged
from ...checkpoint.downloads import broken_tokenizer_files
from ...checkpoint.names import Extra
from ...checkpoint.shards import INDEX, read_headers
from ...checkpoint.tokenizer_files import has_tokenizer
from ...checks import weights
from ...engines.trtllm.checks import hardware
from ...findings import Finding, Severity, first_few, note, size, stop_on_errors, warning
from .documents import as_bytes, other_files, written_files
from .entries import Action, Entry, list_entries
from .request import ConvertRequest
from .selection import Selection, changes, select
from .shards import index_of, plan_shards, write_shard

_SPARE_BYTES = 1 << 20  # for the file system's own records


def _objections(selection: Selection, request: ConvertRequest) -> Iterator[Finding]:
    plan = selection.plan
    yield from (finding for finding in weights.stored(plan) if finding.severity is Severity.ERROR)
    for finding in weights.awq(plan):
        # A plain copy is still recognizable as a damaged export. A decoded one would look sound.
        yield finding if selection.decoded else replace(finding, severity=Severity.WARNING, forceable=False)
    if request.target:
        yield from hardware.generation(plan)
    yield from selection.loader.objections(plan)
    yield from broken_tokenizer_files(plan.checkpoint.folder)
    if not has_tokenizer(plan.checkpoint.folder):
        fix = "copy tokenizer.json, tokenizer_config.json and chat_template.jinja from the original model"
        yield warning("tokenizer-missing", "the checkpoint has no tokenizer, so the output has none", fix)


def _require_valid_scales(selection: Selection) -> None:
    if selection.labels or selection.decoded:
        from ...checkpoint.arrays import Arrays, require_valid_scales

        require_valid_scales(selection.linears, Arrays())


@contextlib.contextmanager
def preview(checkpoint: Checkpoint, request: ConvertRequest) -> Iterator[Checkpoint]:
    """What a conversion would write, in a temporary folder whose shards hold only their headers."""
    selection = select(checkpoint, request)
    with tempfile.TemporaryDirectory(prefix="trtllm-qwen35-") as scratch:
        folder, sizes = Path(scratch), {}
        for name, content in written_files(selection, checkpoint.raw_config).items():
            (folder / name).write_bytes(content)
        for shard in plan_shards(list_entries(selection, {})):
            (folder / shard.name).write_bytes(shard.header)
            sizes[folder / shard.name] = len(shard.header) + shard.data_bytes
        for file in other_files(selection)[0]:
            if len(file.parts) == 1 and not (folder / file).exists():
                (folder / file).symlink_to(checkpoint.folder / file)
        yield read_checkpoint(folder, sizes=sizes)


def _changes_no_tensor(checkpoint: Checkpoint, entries: list[Entry]) -> bool:
    """Whether the output's tensors are the source's.

    A KV cache's scales may stay, since no host reads them unless the metadata asks for that cache.
    """
    scales = checkpoint.tensors.extras.get(Extra.KV_SCALES, {}).values()
    stored = {(t.name, t.dtype, t.shape) for t in read_headers(checkpoint.folder)}
    written = {(e.name, e.dtype, e.shape) for e in entries} | {(t.name, t.dtype, t.shape) for t in scales}
    are_copies = all(e.action is Action.COPY and e.source.name == e.name for e in entries)
    are_beside = all(file.parent == checkpoint.folder for file in checkpoint.shards)
    return are_copies and written == stored and are_beside


def _linked_name(file: Path, shards: Sequence[Path]) -> str:
    return file.name if len(shards) > 1 else "model.safetensors"


def _link(file: Path, link: Path) -> bool:
    """Links a file, and returns whether the link is a hard one, which outlives the source.

    A hard link can't cross file systems, so the link is then symbolic.
    """
    try:
        link.hardlink_to(file.resolve())
    except OSError:
        link.symlink_to(file.resolve())
    return not link.is_symlink()


def convert_checkpoint(source: str | os.PathLike[str], out: Path, request: ConvertRequest) -> list[Finding]:
    """Write the output, and say what changed. Raises `Qwen35Error`, and then leaves nothing behind."""
    checkpoint = open_checkpoint(source)
    return write_converted(checkpoint, check_destination(checkpoint.folder, out), request, {})


def write_converted(
    checkpoint: Checkpoint, out: Path, request: ConvertRequest, updates: dict[str, Update]
) -> list[Finding]:
    """Writes the output. `updates` has a LoRA adapter's updates, by canonical name."""
    selection = select(checkpoint, request)
    findings = list(_objections(selection, request))
    stop_on_errors(findings, force=selection.plan.target.switches.force)

    entries = list_entries(selection, updates)
    linked = checkpoint.shards if request.target and _changes_no_tensor(checkpoint, entries) else ()
    shards = [] if linked else plan_shards(entries)
    written = written_files(selection, checkpoint.raw_config)
    if len(linked) > 1:
        files = {tensor.name: tensor.file.name for tensor in read_headers(checkpoint.folder)}
        sizes = {"total_size": sum(entry.nbytes for entry in entries)}
        written = {INDEX: as_bytes({"metadata": sizes, "weight_map": files})} | written
    if len(shards) > 1:
        written = {INDEX: as_bytes(index_of(shards))} | written
    copied, left = other_files(selection)
    copied = [name for name in copied if str(name) not in written]
    data_bytes = sum(shard.data_bytes for shard in shards)
    total = data_bytes + sum(len(shard.header) for shard in shards) + sum(map(len, written.values()))
    total += sum((checkpoint.folder / name).stat().st_size for name in copied)

    with staged(out, total + _SPARE_BYTES) as folder, ThreadPoolExecutor(1) as beside:
        scales = beside.submit(_require_valid_scales, selection)
        symbolic = [file for file in linked if not _link(file, folder / _linked_name(file, linked))]
        with tqdm(desc="Converting", total=data_bytes, unit="B", unit_scale=True, mininterval=1) as progress:
            for shard in shards:
                write_shard(shard, folder, progress.update)
                scales.result()
            scales.result()
        for name in copied:
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(checkpoint.folder / name, folder / name)
        for file, content in written.items():
            (folder / file).write_bytes(content)

    findings += changes(selection, links=bool(linked))
    if linked:
        kind = "hard links, and take no more space"
        if symbolic:
            kind = f"symbolic links, so keep {checkpoint.folder}"
        findings.append(note("converted", f"only metadata had to change: the weights are {kind}"))
    if left:
        findings.append(note("not-converted", f"not copied: {first_few(left)}"))
    return [*findings, note("converted", f"wrote {size(total)} to {out}")]
