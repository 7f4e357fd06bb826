"""`smoke --against`: an export against the model that it was made from."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path

from ...checkpoint import Checkpoint
from ...checkpoint.files import first_line
from ...checkpoint.layout import LM_HEAD
from ...findings import Finding, error, first_few, logger, note, refusal, warning
from ...weights.reader import Reader
from . import texts
from .agreement import FEWEST_TOKENS
from .comparison import Figures, mean_of, measure, perplexity_of, tail_of
from .export_models import Exported, Likeness, PlainlyRounded, compare_weights
from .packing import pack
from .prompts import Prompter
from .reference import Reference
from .report import TOO_FEW_TOKENS, Comparison, SmokeReport

_SEQUENCE_TOKENS, _SEQUENCES_AT_ONCE, _MOST_TOKENS = 512, 2, 16384
# Each limit is a margin on what plain rounding gives, and a floor for 16-bit storage.
_ERROR_MARGIN, _ERROR_FLOOR = 2.0, 0.02
_KL_MARGIN, _KL_FLOOR = 4.0, 0.002
_GAIN_LIMIT = 0.08
_LOSSY_KL = 0.5
Batch = list[tuple[int, ...]]
_FIX = (
    "check that the base is the model that was exported; if it is, export again without AWQ and with "
    "calibration text like yours, or leave that module unquantized; to test a merge, pass its adapter"
)


def require_same_shape(export: Checkpoint, base: Checkpoint, what: str, fix: str) -> None:
    """Raises unless the two models have one shape. Other settings may differ: the comparison shows that."""
    ours, theirs = dataclasses.asdict(export.config), dataclasses.asdict(base.config)
    keys = [key for key in ("vocab_size", "hidden_size", "layer_types") if ours[key] != theirs[key]]
    if keys:
        message = f"{what} and the base are different models: they differ in {first_few(keys)}"
        raise refusal("base-mismatch", message, fix, base.folder)


def _built_in_text(prompter: Prompter, question: str) -> list[Batch]:
    chats = [prompter.turn(asked).text + answer for asked, answer in ((question, ""), *texts.CHATS)]
    return [[ids for text in (*chats, *texts.PASSAGES) if (ids := prompter.encode(text))]]


def _users_text(prompter: Prompter, file: Path, findings: list[Finding]) -> list[Batch]:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            ids = prompter.encode(stream.read(64 * _MOST_TOKENS))
    except (OSError, ValueError) as cause:
        message = f"the text can't be read as UTF-8: {first_line(cause)}"
        raise refusal("option-invalid", message, "pass a text file that is saved as UTF-8", file) from cause
    if len(ids) < FEWEST_TOKENS:
        message = f"the text has {len(ids)} tokens, which shows nothing"
        raise refusal(TOO_FEW_TOKENS, message, "pass a page or more", file)
    if len(ids) > _MOST_TOKENS:
        findings.append(note("not-checked", f"only the text's first {_MOST_TOKENS} tokens were scored"))
    starts = range(0, min(len(ids), _MOST_TOKENS), _SEQUENCE_TOKENS)
    sequences = [ids[start : start + _SEQUENCE_TOKENS] for start in starts]
    firsts = range(0, len(sequences), _SEQUENCES_AT_ONCE)
    return [sequences[first : first + _SEQUENCES_AT_ONCE] for first in firsts]


def _is_smoothed(export: Checkpoint, base: Checkpoint) -> bool:
    """AWQ and its kind move factors between norms and weights, so that only whole modules can be compared."""
    reader, theirs = Reader(), base.tensors.plain
    norms = (
        (stored, theirs[name])
        for name, stored in export.tensors.plain.items()
        if "layernorm" in name and name in theirs
    )
    changed = any(
        not reader.read(ours).bfloat16().equal(reader.read(original).bfloat16()) for ours, original in norms
    )
    return changed or any(linear.pre_quant_scale for linear in export.all_linears())


def _objections(
    figures: Figures, honest: Figures, likeness: dict[str, Likeness], tolerance: float
) -> Iterator[tuple[str | None, str]]:
    """Yields each objection with its module, in the model's order."""
    explained = honest.mean_errors()
    for module, found in figures.mean_errors().items():
        usual = explained[module]
        for name, (gain, _) in likeness.items():
            if f"{name}.".startswith(f"{module}.") and abs(gain - 1) > tolerance * _GAIN_LIMIT:
                yield module, f"the weight of {name} is {gain:.3g} times the base's, so a scale is wrong"
        if found > tolerance * (_ERROR_MARGIN * usual + _ERROR_FLOOR):
            message = f"its error is {found:.3f}, and plain rounding of the same weights gives {usual:.3f}"
            yield module, message
    kl, usual = (sum(one.kl) / len(one.kl) for one in (figures, honest))
    if kl > tolerance * (_KL_MARGIN * usual + _KL_FLOOR):
        message = f"the KL divergence is {kl:.4f}, and plain rounding of the same weights gives {usual:.4f}"
        yield None, message


def _require_finite(figures: Figures) -> None:
    values = (*figures.mean_errors().items(), (LM_HEAD, sum(figures.kl)))
    if broken := [name for name, value in values if not math.isfinite(value)]:
        message = f"the export or the base computes NaN or infinite values, first in {broken[0]}"
        fix = "export the checkpoint again: a weight or a scale is damaged"
        raise refusal("logits-not-finite", message, fix)


def comparison_of(figures: Figures, honest: Figures, parts_at: str | None) -> Comparison:
    errors = figures.mean_errors()
    worst = max(errors, key=errors.__getitem__)
    kl = [max(value, 0.0) for value in figures.kl]  # Rounding can make a zero negative.
    (mean_kl, kl_interval), (top1, top1_interval) = mean_of(kl), mean_of(figures.same_best)
    kl_tail, kl_tail_interval = tail_of(kl)
    return Comparison(
        tokens=len(kl),
        kl=mean_kl,
        top1=top1,
        worst_module=worst,
        worst_error=errors[worst],
        parts_at=parts_at,
        perplexity=perplexity_of(figures),
        kl_interval=kl_interval,
        kl_tail=kl_tail,
        kl_tail_interval=kl_tail_interval,
        top1_interval=top1_interval,
        honest_kl=max(sum(honest.kl) / len(kl), 0.0),
    )


def score(
    models: dict[Reference, Figures], base: Reference, prompter: Prompter, question: str, text: Path | None
) -> list[Finding]:
    """Fills in each model's figures. The first model is the one under test."""
    findings: list[Finding] = []
    batches = _users_text(prompter, text, findings) if text else _built_in_text(prompter, question)
    for number, batch in enumerate(batches, 1):
        logger.info("scoring text on the CPU: part %d of %d", number, len(batches))
        measure(models, base, pack(batch))
        _require_finite(next(iter(models.values())))
    return findings


def prove_export(
    export: Checkpoint, base: Checkpoint, question: str, text: Path | None, tolerance: float
) -> SmokeReport:
    require_same_shape(export, base, "the export", "pass the model that was exported")
    likeness, figures, honest = compare_weights(export, base), Figures(), Figures()
    models: dict[Reference, Figures] = {
        Exported(export): figures,
        PlainlyRounded(base, export, likeness): honest,
    }
    findings = score(models, Reference(base), Prompter(base), question, text)
    objections = _objections(figures, honest, {} if _is_smoothed(export, base) else likeness, tolerance)
    module, objection = next(objections, (None, ""))
    found = comparison_of(figures, honest, module)
    if objection:
        place = f" at {module}" if module else ""
        message = f"the export diverges from the base{place}: {objection}"
        findings.append(error("export-differs", message, _FIX))
    elif found.kl > _LOSSY_KL:
        message = f"the export is sound, but its formats cost this model a KL divergence of {found.kl:.2f}"
        fix = f"leave {found.worst_module} unquantized, or use more bits"
        findings.append(warning("export-lossy", message, fix))
    return SmokeReport("", tuple(findings), comparison=found)
