"""One rank's share of a unit's weights, still packed, for kernels that we call ourselves."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from ..formats import Linear
from ..planning.kernels.humming import Product, products, stored_group
from ..planning.plan import Plan
from ..planning.units import Kind, Unit
from .codecs import dequantize, packed_rows
from .codecs.codec import PackedRows
from .operands import Operands, arrange
from .reader import Reader


class PackedWeight(NamedTuple):
    rows: PackedRows
    """With a scale for each of the product's groups."""
    scale: float
    """Multiplies the whole weight."""


def _regrouped(part: Linear, product: Product, reader: Reader) -> Operands:
    tensors = {name: t for name, t in packed_rows(part, reader)._asdict().items() if t is not None}
    if not product.zero_points:
        tensors.pop("zeros", None)
    if product.group and (repeats := stored_group(part) // product.group) > 1:
        for name in tensors.keys() - {"codes"}:
            repeated = tensors[name][..., None].expand(-1, -1, repeats).flatten(1)
            tensors[name] = repeated[:, : part.columns // product.group]
    return tensors


def _rank_rows(tensor: torch.Tensor, rank: int, ranks: int) -> torch.Tensor:
    """Ranks have equal runs, so the last one's may be padded, as the host pads a vocabulary."""
    count = -(-len(tensor) // ranks)
    run = tensor[rank * count : (rank + 1) * count]
    return run if len(run) == count else functional.pad(run, (0, 0, 0, count - len(run)))


def _rank_columns(tensor: torch.Tensor, rank: int, ranks: int) -> torch.Tensor:
    """Every rank has a scale that spans the whole row."""
    return tensor if tensor.shape[1] == 1 else tensor.chunk(ranks, dim=1)[rank]


def _share(parts: Sequence[Operands], rank: int, ranks: int, *, by_columns: bool) -> Operands:
    """The rank's share of each part, one below the other."""
    take = _rank_columns if by_columns else _rank_rows
    shares = {name: [take(part[name], rank, ranks) for part in parts] for name in parts[0]}
    return {name: torch.cat(runs) if len(runs) > 1 else runs[0] for name, runs in shares.items()}


def _linear_share(plan: Plan, unit: Unit, parts: list[Operands], rank: int) -> Operands:
    ranks = plan.target.options.tp_size
    return _share(arrange(plan, unit, parts), rank, ranks, by_columns=unit.kind is Kind.ROW)


def packed_linear(plan: Plan, unit: Unit, reader: Reader, rank: int) -> PackedWeight:
    (product,) = products(unit)
    share = _linear_share(plan, unit, [_regrouped(part, product, reader) for part in unit.parts], rank)
    return PackedWeight(PackedRows(**share), unit.parts[0].factor(unit.weight_scale or 1.0))


def decoded_linear(plan: Plan, unit: Unit, reader: Reader, rank: int, dtype: torch.dtype) -> torch.Tensor:
    """What `packed_linear` stands for, from the format's exact decoder."""
    parts = [{"weight": dequantize(part, reader, dtype)} for part in unit.parts]
    return _linear_share(plan, unit, parts, rank)["weight"]


class ExpertShare(NamedTuple):
    """Which experts a rank has, and which slice of each."""

    first: int = 0
    tp_rank: int = 0
    tp_size: int = 1

    def parts(self, unit: Unit, local_expert: int) -> tuple[Linear, ...]:
        """Gate, up and down."""
        start = 3 * (self.first + local_expert)
        return unit.parts[start : start + 3]

    def of(self, gate: Operands, up: Operands, down: Operands) -> tuple[Operands, Operands]:
        return (
            _share([gate, up], self.tp_rank, self.tp_size, by_columns=False),
            _share([down], self.tp_rank, self.tp_size, by_columns=True),
        )


def packed_expert(
    unit: Unit, share: ExpertShare, expert: int, reader: Reader
) -> tuple[PackedWeight, PackedWeight]:
    """Gate and up as one weight, and down."""
    first, second = products(unit)
    parts = share.parts(unit, expert)
    pairs = zip(parts, (first, first, second), strict=True)
    gate_up_rows, down_rows = share.of(*(_regrouped(part, product, reader) for part, product in pairs))
    gate, up, down = (p.factor(reader.scalar(p.tensor_scale)) if p.tensor_scale else 1.0 for p in parts)
    # A product has one scale. An expert is linear in `up`, so the difference moves to `down`.
    return PackedWeight(PackedRows(**gate_up_rows), gate), PackedWeight(
        PackedRows(**down_rows), down * up / gate
    )


def decoded_expert(
    unit: Unit, share: ExpertShare, expert: int, reader: Reader
) -> tuple[torch.Tensor, torch.Tensor]:
    """What `packed_expert` stands for, in float32."""
    parts = ({"weight": dequantize(part, reader, torch.float32)} for part in share.parts(unit, expert))
    gate_up, down = share.of(*parts)
    return gate_up["weight"], down["weight"]
