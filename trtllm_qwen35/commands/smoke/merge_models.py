"""A base with its adapter applied unmerged, and the same as an exact merge would round it."""

import torch
import torch.nn.functional as F

from ...checkpoint import Checkpoint
from ...checkpoint.adapter import EMBEDDING_MODULE, Update
from ...checkpoint.layout import EMBEDDING, LM_HEAD
from ...formats import PLAIN, Linear
from ...formats.plain import as_linear
from ...weights.codecs import decode, encoded, row_chunks
from ...weights.lora import factors, merged_rows
from ...weights.reader import DTYPES
from .packing import Packing
from .reference import Reference

_RUN_ELEMENTS = 1 << 22


class Unmerged(Reference):
    """Computes as training did: the input goes through the base's weight, and through the two factors."""

    def __init__(self, base: Checkpoint, updates: dict[str, Update]) -> None:
        super().__init__(base)
        self._updates = dict(updates)
        if base.config.tie_word_embeddings and EMBEDDING_MODULE in updates:
            self._updates[LM_HEAD] = updates[EMBEDDING_MODULE]

    def embed(self, packing: Packing) -> torch.Tensor:
        rows = super().embed(packing)
        if update := self._updates.get(EMBEDDING_MODULE):
            left, right = factors(update, self._reader)
            rows += left[packing.tokens] @ right
        return rows

    def _row_lengths(self, linear: Linear, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        tensors = encoded(linear, self._reader)
        runs = (
            decode(linear, tensors, torch.float32, rows) + left[rows] @ right
            for rows in row_chunks(linear, _RUN_ELEMENTS)
        )
        return torch.cat([run.norm(dim=1) for run in runs]).clamp_min(1e-30)

    def _apply(self, linear: Linear, x: torch.Tensor) -> torch.Tensor:
        result = super()._apply(linear, x)
        if update := self._updates.get(linear.name):
            left, right = factors(update, self._reader)
            result += x @ right.T @ left.T
            if update.magnitude:
                result *= self._reader.read(update.magnitude).float() / self._row_lengths(linear, left, right)
        return result


class ExactlyMerged(Unmerged):
    """Each weight is merged in float32, and rounded once to the type in which `merged` stores it."""

    def __init__(self, base: Checkpoint, updates: dict[str, Update], merged: Checkpoint) -> None:
        super().__init__(base, updates)
        plain = merged.tensors.plain
        linears = (as_linear(LM_HEAD, plain[EMBEDDING]), *merged.all_linears())
        stored = plain | {linear.name: linear.weight for linear in linears if linear.format is PLAIN}
        self._dtypes = {name: DTYPES[tensor.dtype] for name, tensor in stored.items()}

    def _rounded(self, name: str, values: torch.Tensor) -> torch.Tensor:
        return values.to(self._dtypes.get(name, torch.float32)).float()

    def embed(self, packing: Packing) -> torch.Tensor:
        return self._rounded(EMBEDDING, super().embed(packing))

    def _plain(self, name: str) -> torch.Tensor:
        return self._rounded(name, super()._plain(name))

    def _as_stored(self, linear: Linear, weight_rows: torch.Tensor) -> torch.Tensor:
        return self._rounded(linear.name, weight_rows)

    def _apply(self, linear: Linear, x: torch.Tensor) -> torch.Tensor:
        if linear.name not in self._updates:
            return super()._apply(linear, x)
        runs = merged_rows(linear, self._updates[linear.name], self._reader, torch.float32)
        return torch.cat([F.linear(x, self._as_stored(linear, run)) for run in runs], dim=1)
