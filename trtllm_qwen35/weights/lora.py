"""A weight with a LoRA update added, computed in float32 and rounded once."""

from collections.abc import Iterator

import torch

from ..checkpoint.adapter import Update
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


def _factors(linear: Linear, update: Update, reader: Reader) -> tuple[torch.Tensor, torch.Tensor]:
    """`[rows, rank]` and `[rank, columns]`. Experts take turns in `b`, and follow each other in `a`."""
    a = _finite(update.a, reader.read(update.a).unflatten(0, (update.experts, -1))[update.expert])
    b = _finite(update.b, reader.read(update.b)[:, update.expert :: update.experts])
    left, right = (a.T, b.T) if update.transposed else (b, a)
    return left[update.first_row : update.first_row + linear.rows] * update.scaling, right.contiguous()


def merged_rows(linear: Linear, update: Update, reader: Reader, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    """Each run is valid until the next is asked for."""
    tensors, (left, right) = encoded(linear, reader), _factors(linear, update, reader)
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
