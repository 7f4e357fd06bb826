"""A linear and a layer of routed experts, for every backend. They hold no weights until `load`."""

import torch
from torch import Tensor, nn

from ...planning.kernels.humming import Product, products
from ...planning.plan import Plan
from ...planning.units import Unit
from ...weights.operands import output_factors
from ...weights.packed import ExpertShare, packed_expert, packed_linear
from ...weights.reader import Reader
from . import ops
from .gemm import Tensors, gemm_for, tensor_names

EXPERT_RUN_BYTES = 1 << 28
"""Experts are re-packed this much at a time, which bounds what a load needs beyond the weights."""


def _parameter(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class _Weights(nn.Module):
    """One product's tensors. Only Humming knows their shapes, so until it has, they are empty."""

    def __init__(self, product: Product) -> None:
        super().__init__()
        self.key, self.names = ops.key_of(product), tensor_names(product)
        for name in self.names:
            self.register_parameter(name, _parameter(torch.empty(0, dtype=torch.int32)))

    def arguments(self) -> tuple[str, list[Tensor]]:
        return self.key, [getattr(self, name) for name in self.names]


def _linear_tensors(plan: Plan, unit: Unit, reader: Reader, device: torch.device, rank: int) -> Tensors:
    gemm = gemm_for(products(unit)[0], getattr(torch, plan.dtype), device)
    prepared = gemm.prepare([packed_linear(plan, unit, reader, rank)]) | {"locks": gemm.new_locks()}
    tensors = {f"packed.{name}": tensor for name, tensor in prepared.items()}
    if unit.output_factors:
        tensors["output_factors"] = output_factors(plan, unit, rank).to(device)
    return tensors


def _expert_tensors(
    plan: Plan, unit: Unit, reader: Reader, device: torch.device, share: ExpertShare
) -> Tensors:
    pairs = zip(("gate_up", "down"), products(unit), strict=True)
    gemms = {name: gemm_for(product, getattr(torch, plan.dtype), device) for name, product in pairs}
    tensors = {f"{name}.locks": gemm.new_locks() for name, gemm in gemms.items()}
    run = max(EXPERT_RUN_BYTES * unit.copies // unit.kernel.nbytes(unit, plan.dtype), 1)
    for start in range(0, unit.copies, run):
        stop = min(start + run, unit.copies)
        by_product = zip(
            *(packed_expert(unit, share, index, reader) for index in range(start, stop)), strict=True
        )
        for (product, gemm), weights in zip(gemms.items(), by_product, strict=True):
            for name, tensor in gemm.prepare(weights).items():
                if start == 0:
                    tensors[f"{product}.{name}"] = tensor.new_empty(unit.copies, *tensor.shape[1:])
                tensors[f"{product}.{name}"][start:stop] = tensor
    return tensors


def _assign(module: nn.Module, tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        owner, _, leaf = name.rpartition(".")
        setattr(module.get_submodule(owner), leaf, _parameter(tensor))


class HummingLinear(nn.Module):
    def __init__(self, unit: Unit) -> None:
        super().__init__()
        self.product = products(unit)[0]
        self.packed = _Weights(self.product)
        self.output_factors = _parameter(torch.empty(0)) if unit.output_factors else None

    @staticmethod
    def load(
        module: nn.Module, plan: Plan, unit: Unit, reader: Reader, device: torch.device, rank: int = 0
    ) -> None:
        """`module` is one of these, or the copy that an exported graph has of one."""
        _assign(module, _linear_tensors(plan, unit, reader, device, rank))

    def forward(self, x: Tensor, as_for: int = 0) -> Tensor:
        outputs = ops.linear(x, *self.packed.arguments(), as_for)
        return outputs if self.output_factors is None else (outputs * self.output_factors).to(x.dtype)

    def extra_repr(self) -> str:
        return str(self.product)


class HummingExperts(nn.Module):
    def __init__(self, unit: Unit, share: ExpertShare) -> None:
        super().__init__()
        self.gate_up, self.down = map(_Weights, products(unit))
        has_all = 3 * unit.copies == len(unit.parts)
        self.first = None if has_all else share.first

    @staticmethod
    def load(
        module: nn.Module, plan: Plan, unit: Unit, reader: Reader, device: torch.device, share: ExpertShare
    ) -> None:
        """`module` is one of these, or the copy that an exported graph has of one."""
        _assign(module, _expert_tensors(plan, unit, reader, device, share))

    def forward(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor, as_for: int = 0) -> Tensor:
        weights = (*self.gate_up.arguments(), *self.down.arguments())
        return ops.experts(x, top_k_index, top_k_weights, *weights, self.first, as_for)
