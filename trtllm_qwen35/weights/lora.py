"""A weight with a LoRA update added, computed in float32 and rounded once."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from ..checkpoint.adapter import Term, Update
from ..findings import refusal
from ..formats import PLAIN, Linear, TensorInfo
from .codecs import decode, encoded, row_chunks
from .reader import Reader

_RUN_ELEMENTS = 1 << 20


def _finite(stored: TensorInfo, values: torch.Tensor) -> torch.Tensor:
    if not values.isfinite().all():
        fix = "use an earlier checkpoint of the training run"
        raise refusal("adapter-invalid", f"{stored.name} has values that are not finite", fix, stored.file)
    return values.float()


def _placed(term: Term, rows: int, reader: Reader) -> tuple[torch.Tensor, torch.Tensor]:
    a = _finite(term.a, reader.read(term.a))
    b = _finite(term.b, reader.read(term.b)[:, term.first_column :: term.column_step][:, : len(a)])
    left, right = (a.T, b.T) if term.transposed else (b, a)
    above, below = term.row_shift, rows - term.row_shift - len(left)  # a negative padding cuts rows off
    return F.pad(left, (0, 0, above, below)) * term.scaling, right


def factors(update: Update, reader: Reader) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns `[rows, rank]` and `[rank, columns]`, whose product is added to the weight."""
    lefts, rights = zip(*(_placed(term, update.shape[0], reader) for term in update.terms), strict=True)
    return torch.cat(lefts, dim=1), torch.cat(rights)


def merged_rows(linear: Linear, update: Update, reader: Reader, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    """Yields the merged weight in runs of rows. Each run is valid only until the next is asked for."""
    tensors, (left, right) = encoded(linear, reader), factors(update, reader)
    lengths = _finite(update.magnitude, reader.read(update.magnitude)) if update.magnitude else None
    runs = list(row_chunks(linear, _RUN_ELEMENTS))
    # Fresh memory for each run would cost more than the arithmetic.
    exact, rounded = (
        torch.empty(runs[0].stop, linear.columns, dtype=kind) for kind in (torch.float32, dtype)
    )
    is_plain = linear.format is PLAIN and not linear.pre_quant_scale
    for rows in runs:
        weight = exact[: rows.stop - rows.start]
        weight.copy_(tensors["weight"][rows] if is_plain else decode(linear, tensors, torch.float32, rows))
        weight.addmm_(left[rows], right)
        if lengths is not None:
            weight.mul_(lengths[rows, None] / weight.norm(dim=1, keepdim=True).clamp_min(1e-30))
        yield rounded[: len(weight)].copy_(weight)
