"""A linear and a layer of routed experts, for every backend. They hold no weights until `load_humming`."""

import torch
from torch import Tensor, nn

from ...formats import INT8
from ...planning.humming import TILE_COLUMNS, GemmSpec, gemm_specs
from ...planning.modules import ModuleSpec
from ...planning.plan import Plan
from ...weights.codecs.codec import PackedRows
from ...weights.operands import output_factors
from ...weights.packed import ExpertShard, PackedWeight, packed_expert, packed_linear
from ...weights.reader import Reader
from . import ops
from .gemm import Tensors, gemm_for, tensor_names

EXPERT_RUN_BYTES = 1 << 28
"""Experts are re-packed this much at a time, which bounds what a load needs beyond the weights."""
_ALL_EXPERTS = ExpertShard()


def _parameter(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class _Weights(nn.Module):
    """One GEMM's tensors. Only Humming knows their shapes, so they are empty until it has packed them."""

    def __init__(self, gemm_spec: GemmSpec) -> None:
        super().__init__()
        self.key, self.names = ops.key_of(gemm_spec), tensor_names(gemm_spec)
        for name in self.names:
            self.register_parameter(name, _parameter(torch.empty(0, dtype=torch.int32)))

    def arguments(self) -> tuple[str, list[Tensor]]:
        return self.key, [getattr(self, name) for name in self.names]

    def grouped(self, x: Tensor, offsets: Tensor) -> Tensor:
        return ops.grouped(x, offsets, *self.arguments())


def _linear_tensors(plan: Plan, spec: ModuleSpec, reader: Reader, device: torch.device, rank: int) -> Tensors:
    gemm = gemm_for(gemm_specs(spec)[0], getattr(torch, plan.dtype), device)
    prepared = gemm.prepare([packed_linear(plan, spec, reader, rank)]) | {"locks": gemm.new_locks()}
    tensors = {f"packed.{name}": tensor for name, tensor in prepared.items()}
    if spec.output_factors:
        tensors["output_factors"] = output_factors(plan, spec, rank).to(device)
    return tensors


def _expert_tensors(
    plan: Plan, spec: ModuleSpec, reader: Reader, device: torch.device, shard: ExpertShard
) -> Tensors:
    pairs = zip(("gate_up", "down"), gemm_specs(spec), strict=True)
    gemms = {name: gemm_for(gemm_spec, getattr(torch, plan.dtype), device) for name, gemm_spec in pairs}
    tensors = {f"{name}.locks": gemm.new_locks() for name, gemm in gemms.items()}
    run = max(EXPERT_RUN_BYTES * spec.copies // spec.kernel.nbytes, 1)
    for start in range(0, spec.copies, run):
        stop = min(start + run, spec.copies)
        experts = (packed_expert(spec, shard, index, reader) for index in range(start, stop))
        for (part, gemm), weights in zip(gemms.items(), zip(*experts, strict=True), strict=True):
            for name, tensor in gemm.prepare(weights).items():
                if start == 0:
                    tensors[f"{part}.{name}"] = tensor.new_empty(spec.copies, *tensor.shape[1:])
                tensors[f"{part}.{name}"][start:stop] = tensor
    return tensors


def _assign(module: nn.Module, tensors: Tensors) -> nn.Module:
    for name, tensor in tensors.items():
        owner, _, leaf = name.rpartition(".")
        setattr(module.get_submodule(owner), leaf, _parameter(tensor))
    return module


class HummingLinear(nn.Module):
    def __init__(self, spec: ModuleSpec) -> None:
        super().__init__()
        self.gemm_spec = gemm_specs(spec)[0]
        self.packed = _Weights(self.gemm_spec)
        self.output_factors = _parameter(torch.empty(0)) if spec.output_factors else None

    def forward(self, x: Tensor, tuning_m: int = 0) -> Tensor:
        outputs = ops.linear(x, *self.packed.arguments(), tuning_m)
        return outputs if self.output_factors is None else (outputs * self.output_factors).to(x.dtype)

    def extra_repr(self) -> str:
        return str(self.gemm_spec)


class RoundedLinear(nn.Module):
    """A 16-bit weight, rounded to INT8 in groups of `TILE_COLUMNS`. Only a draft may use this."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        gemm_spec = GemmSpec(INT8, len(weight), weight.shape[1], TILE_COLUMNS, False, 0)
        gemm = gemm_for(gemm_spec, weight.dtype, weight.device)
        groups = weight.to("cpu", torch.float32, copy=True).unflatten(1, (-1, TILE_COLUMNS))
        scales = groups.abs().amax(2).clamp_min(1e-12) / 127
        codes = groups.div_(scales[..., None]).round_().add_(128).to(torch.uint8).flatten(1)
        self.packed = _Weights(gemm_spec)
        prepared = gemm.prepare([PackedWeight(PackedRows(codes, scales), 1.0)])
        _assign(self.packed, prepared | {"locks": gemm.new_locks()})

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, *self.packed.arguments())


class HummingExperts(nn.Module):
    def __init__(self, spec: ModuleSpec, shard: ExpertShard) -> None:
        super().__init__()
        self.gate_up, self.down = map(_Weights, gemm_specs(spec))
        has_all = 3 * spec.copies == len(spec.parts)
        self.first = None if has_all else shard.first

    def forward(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor, tuning_m: int = 0) -> Tensor:
        weights = (*self.gate_up.arguments(), *self.down.arguments())
        return ops.experts(x, top_k_index, top_k_weights, *weights, self.first, tuning_m)


def humming_module(spec: ModuleSpec, shard: ExpertShard = _ALL_EXPERTS) -> nn.Module:
    return HummingExperts(spec, shard) if spec.is_experts else HummingLinear(spec)


def load_humming(
    module: nn.Module,
    plan: Plan,
    spec: ModuleSpec,
    reader: Reader,
    device: torch.device,
    rank: int = 0,
    shard: ExpertShard = _ALL_EXPERTS,
) -> nn.Module:
    """Fills a `humming_module`, or an exported graph's copy of one.

    Linears use `rank`, and experts `shard`.
    """
    if spec.is_experts:
        return _assign(module, _expert_tensors(plan, spec, reader, device, shard))
    return _assign(module, _linear_tensors(plan, spec, reader, device, rank))
