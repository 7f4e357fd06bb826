"""Fills the exported graph's parameters from the shards.

The host's own loader is not used: it starts from random values, and keeps them where a tensor is missing.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ...findings import first_few, refusal
from ...layers.humming.modules import HummingExperts, HummingLinear
from ...planning.kernel import Provider
from ...planning.plan import Plan
from ...planning.units import Kind
from ...weights.packed import ExpertShare
from ...weights.reader import Reader
from . import rotary
from .linears import expert_tensors, linear_tensors


def _tensors(plan: Plan, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    reader = Reader()
    yield "model.frequencies", rotary.frequencies(plan.checkpoint.config)
    for name, stored in plan.checkpoint.tensors.plain.items():
        tensor = reader.read(stored)
        centred = name.endswith("norm.weight") and ".linear_attn." not in name
        yield name, tensor.float() + 1 if centred else tensor
    units = [unit for unit in plan.units if unit.kernel.provider is not Provider.HUMMING]
    for unit in tqdm(units, desc="Loading weights", disable=None):
        read = expert_tensors if unit.kind is Kind.EXPERTS else linear_tensors
        for leaf, tensor in read(plan, unit, reader, device).items():
            yield f"{unit.name}.{leaf}", tensor


@torch.no_grad()
def load_humming_units(model: nn.Module, plan: Plan, device: torch.device) -> None:
    reader = Reader()
    for unit in tqdm(plan.units_of(Provider.HUMMING), desc="Loading packed weights", disable=None):
        module = model.get_submodule(unit.name)
        if unit.kind is Kind.EXPERTS:
            HummingExperts.load(module, plan, unit, reader, device, ExpertShare())
        else:
            HummingLinear.load(module, plan, unit, reader, device)


@torch.no_grad()
def load_planned(model: nn.Module, plan: Plan, device: torch.device) -> None:
    packed = tuple(f"{unit.name}." for unit in plan.units_of(Provider.HUMMING))
    unfilled = {name: value for name, value in model.named_parameters() if not name.startswith(packed)}
    misfits = []
    for name, tensor in _tensors(plan, device):
        if name not in unfilled or unfilled[name].shape != tensor.shape:
            misfits.append(name)
            continue
        owner, _, leaf = name.rpartition(".")
        filled = nn.Parameter(tensor.to(device, unfilled.pop(name).dtype), requires_grad=False)
        setattr(model.get_submodule(owner), leaf, filled)
    if names := sorted({*misfits, *unfilled}):
        message = (
            f"after AutoDeploy's transforms, these parameters and tensors do not match: {first_few(names)}"
        )
        raise refusal(
            "host-unsupported", message, "remove `transforms` from the options, or use --backend pytorch"
        )
    load_humming_units(model, plan, device)
