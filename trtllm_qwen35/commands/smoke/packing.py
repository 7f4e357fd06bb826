"""Many token sequences as the rows of one matrix, so that each weight is read once for all of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Packing:
    tokens: torch.Tensor
    """The token of each row."""
    rows: tuple[torch.Tensor, ...]
    """Each sequence's rows, in order. Sequences share the rows of a common beginning."""

    def twice(self) -> "Packing":
        """Returns the packing for two sets of hidden states of these sequences, one after the other."""
        return Packing(self.tokens.repeat(2), (*self.rows, *(rows + len(self.tokens) for rows in self.rows)))


def pack(sequences: Iterable[Sequence[int]]) -> Packing:
    known: dict[tuple[int, int], int] = {}  # the row of a token, given the row before it
    every = []
    for sequence in sequences:
        rows = [-1]
        for token in sequence:
            rows.append(known.setdefault((rows[-1], token), len(known)))
        every.append(torch.tensor(rows[1:], dtype=torch.long))
    return Packing(torch.tensor([token for _, token in known], dtype=torch.long), tuple(every))
