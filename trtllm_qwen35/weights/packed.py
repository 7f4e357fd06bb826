"""One rank's shard of a module's weights, still packed, for kernels that we call ourselves."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from ..formats import Linear
from ..planning.humming import GemmSpec, gemm_specs, stored_group
from ..planning.modules import ModuleSpec, ParallelStyle
from ..planning.plan import Plan
from .codecs import dequantize, packed_rows
from .codecs.codec import PackedRows
from .operands import Operands, arrange
from .reader import Reader


class PackedWeight(NamedTuple):
    rows: PackedRows
    """The rows, with a scale for each of the GEMM's groups."""
    scale: float
    """The factor that multiplies the whole weight."""


def _regrouped(part: Linear, gemm_spec: GemmSpec, reader: Reader) -> Operands:
    tensors = {name: t for name, t in packed_rows(part, reader)._asdict().items() if t is not None}
    if not gemm_spec.zero_points:
        tensors.pop("zeros", None)
    if gemm_spec.group and (repeats := stored_group(part) // gemm_spec.group) > 1:
        for name in tensors.keys() - {"codes"}:
            repeated = tensors[name][..., None].expand(-1, -1, repeats).flatten(1)
            tensors[name] = repeated[:, : part.columns // gemm_spec.group]
    return tensors


def _rank_rows(tensor: torch.Tensor, rank: int, ranks: int) -> torch.Tensor:
    """Ranks have equal shards, so the last one's may be padded, as the host pads a vocabulary."""
    count = -(-len(tensor) // ranks)
    run = tensor[rank * count : (rank + 1) * count]
    return run if len(run) == count else functional.pad(run, (0, 0, 0, count - len(run)))


def _rank_columns(tensor: torch.Tensor, rank: int, ranks: int) -> torch.Tensor:
    """Returns a rank's columns. A scale that spans the whole row goes to every rank."""
    return tensor if tensor.shape[1] == 1 else tensor.chunk(ranks, dim=1)[rank]


def _shard(parts: Sequence[Operands], rank: int, ranks: int, *, by_columns: bool) -> Operands:
    """The rank's shard of each part, one below the other."""
    take = _rank_columns if by_columns else _rank_rows
    shards = {name: [take(part[name], rank, ranks) for part in parts] for name in parts[0]}
    return {name: torch.cat(runs) if len(runs) > 1 else runs[0] for name, runs in shards.items()}


def _linear_shard(plan: Plan, module: ModuleSpec, parts: list[Operands], rank: int) -> Operands:
    ranks = plan.target.options.tp_size
    return _shard(arrange(plan, module, parts), rank, ranks, by_columns=module.style is ParallelStyle.ROW)


def packed_linear(plan: Plan, module: ModuleSpec, reader: Reader, rank: int) -> PackedWeight:
    (gemm_spec,) = gemm_specs(module)
    shard = _linear_shard(plan, module, [_regrouped(part, gemm_spec, reader) for part in module.parts], rank)
    return PackedWeight(PackedRows(**shard), module.parts[0].factor(module.weight_scale or 1.0))


def decoded_linear(
    plan: Plan, module: ModuleSpec, reader: Reader, rank: int, dtype: torch.dtype
) -> torch.Tensor:
    """Returns the weight that `packed_linear` stands for, from the format's exact decoder."""
    parts = [{"weight": dequantize(part, reader, dtype)} for part in module.parts]
    return _linear_shard(plan, module, parts, rank)["weight"]


class ExpertShard(NamedTuple):
    """Which experts a rank has, and which slice of each."""

    first: int = 0
    tp_rank: int = 0
    tp_size: int = 1

    def parts(self, module: ModuleSpec, local_expert: int) -> tuple[Linear, ...]:
        """Returns one local expert's gate, up and down projections."""
        start = 3 * (self.first + local_expert)
        return module.parts[start : start + 3]

    def of(self, gate: Operands, up: Operands, down: Operands) -> tuple[Operands, Operands]:
        gate_up = _shard([gate, up], self.tp_rank, self.tp_size, by_columns=False)
        return gate_up, _shard([down], self.tp_rank, self.tp_size, by_columns=True)


def packed_expert(
    module: ModuleSpec, shard: ExpertShard, expert: int, reader: Reader
) -> tuple[PackedWeight, PackedWeight]:
    """Returns an expert's two packed weights: gate and up as one, and down."""
    first, second = gemm_specs(module)
    parts = shard.parts(module, expert)
    pairs = zip(parts, (first, first, second), strict=True)
    gate_up_rows, down_rows = shard.of(*(_regrouped(part, gemm_spec, reader) for part, gemm_spec in pairs))
    gate, up, down = (p.factor(reader.scalar(p.tensor_scale)) if p.tensor_scale else 1.0 for p in parts)
    # A GEMM has one scale. An expert is linear in `up`, so the difference moves to `down`.
    gate_up = PackedWeight(PackedRows(**gate_up_rows), gate)
    return gate_up, PackedWeight(PackedRows(**down_rows), down * up / gate)


def decoded_expert(
    module: ModuleSpec, shard: ExpertShard, expert: int, reader: Reader
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the two weights that `packed_expert` stands for, in float32."""
    parts = ({"weight": dequantize(part, reader, torch.float32)} for part in shard.parts(module, expert))
    gate_up, down = shard.of(*parts)
    return gate_up["weight"], down["weight"]
