"""`smoke MERGED --against ADAPTER`: a merge against its base with the adapter applied unmerged."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from ...checkpoint import Checkpoint
from ...checkpoint.adapter import Adapter, adapted, read_adapter
from ...findings import Finding, error, note, refusal, warning
from ...formats import PLAIN
from .comparison import Figures
from .export import comparison_of, require_same_shape, score
from .merge_models import ExactlyMerged, Unmerged
from .prompts import Prompter
from .reference import Reference
from .report import SmokeReport

# An adapter may change a module by less than an export's floor, so this floor is only float32's noise.
_ERROR_MARGIN, _ERROR_FLOOR = 2.0, 1e-4
_LOSSY_SHARE = 0.5


def _require_unquantized(merged: Checkpoint, base: Checkpoint, adapter: Adapter) -> None:
    """Weights that the adapter leaves alone may stay as the base has them."""
    formats = {linear.name: linear.format for linear in base.all_linears()}
    for linear in merged.all_linears():
        is_kept = linear.format is formats.get(linear.name) and linear.name not in adapter.updates
        if linear.format is not PLAIN and not is_kept:
            message = f"{linear.name} was quantized after the merge, and that error would hide a wrong merge"
            fix = "test the unquantized merge against the adapter, and then this export against that merge"
            raise refusal("option-invalid", message, fix, merged.folder)


def _mean_kl(figures: Figures) -> float:
    return max(sum(figures.kl) / len(figures.kl), 0.0)


def _remarks(adapter: Adapter, figures: Figures, unchanged: Figures, *, passed: bool) -> Iterator[Finding]:
    effect, kl = _mean_kl(unchanged), _mean_kl(figures)
    message = 'here "the base" is the base with the adapter applied unmerged'
    if adapter.updates:
        message += (
            f"; without the adapter's updates the KL divergence is {effect:.2g}, and the merge's {kl:.2g}"
        )
    yield note("merge-reference", message)
    lost, gained = (sum(one.mean_errors().values()) for one in (figures, unchanged))
    if passed and adapter.updates and lost > max(_LOSSY_SHARE * gained, _ERROR_FLOOR):
        message = (
            "the adapter is so slight that rounding to 16 bits loses much of it, so this pass shows little"
        )
        fix = "if the merge is BF16, merge again with --to fp16, which keeps three more bits"
        yield warning("export-lossy", message, fix)
    if adapter.text_only() != adapter:
        message = "what the adapter changes in the vision tower or the MTP head is not tested"
        yield note("not-checked", message)


def prove_merge(
    merged: Checkpoint, folder: Path, base: Checkpoint, question: str, text: Path | None, tolerance: float
) -> SmokeReport:
    """Compares a merge with its base and the unmerged adapter in `folder`."""
    adapter = read_adapter(folder, base.config)
    trained, _ = adapted(base, adapter.text_only(), base.folder)
    require_same_shape(merged, trained, "the merge", "pass the model that was merged into as --base")
    _require_unquantized(merged, trained, adapter)
    figures, honest, unchanged = Figures(), Figures(), Figures()
    models = {
        Reference(merged): figures,
        ExactlyMerged(trained, adapter.updates, merged): honest,
        Reference(trained): unchanged,
    }
    scored = score(models, Unmerged(trained, adapter.updates), Prompter(merged), question, text)
    findings, explained, errors = list(scored), honest.mean_errors(), figures.mean_errors()
    limits = {name: tolerance * (_ERROR_MARGIN * explained[name] + _ERROR_FLOOR) for name in errors}
    module = next((name for name in errors if errors[name] > limits[name]), None)
    findings += _remarks(adapter, figures, unchanged, passed=module is None)
    if module:
        message = (
            f"the merge diverges from the unmerged adapter at {module}: "
            f"its error is {errors[module]:.2g}, and an exact merge gives {explained[module]:.2g}"
        )
        command = shlex.join(["trtllm-qwen35", "convert", str(folder), "OUT", "--base", str(base.folder)])
        fix = f"check that this adapter and base are the ones that were merged; if so, merge again: {command}"
        findings.append(error("export-differs", message, fix))
    return SmokeReport("", tuple(findings), comparison=comparison_of(figures, honest, module))
