"""Fills the exported graph's parameters from the shards.

The host's own loader is not used: it starts from random values, and keeps them where a tensor is missing.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ....findings import first_few, refusal
from ....layers.humming.modules import load_humming
from ....planning.choice import Provider
from ....planning.plan import Plan
from ....weights.codecs import read_plain
from ....weights.reader import Reader
from . import rotary
from .linears import expert_tensors, linear_tensors


def _tensors(plan: Plan, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    reader = Reader()
    yield "model.frequencies", rotary.frequencies(plan.checkpoint.config)
    for name, stored in plan.checkpoint.tensors.plain.items():
        tensor = read_plain(stored, reader)
        centred = name.endswith("norm.weight") and ".linear_attn." not in name
        yield name, tensor.float() + 1 if centred else tensor
    specs = [spec for spec in plan.modules if spec.kernel.provider is not Provider.HUMMING]
    for spec in tqdm(specs, desc="Loading weights", disable=None):
        read = expert_tensors if spec.is_experts else linear_tensors
        for leaf, tensor in read(plan, spec, reader, device).items():
            yield f"{spec.name}.{leaf}", tensor


@torch.no_grad()
def load_humming_modules(model: nn.Module, plan: Plan, device: torch.device) -> None:
    reader = Reader()
    for spec in tqdm(plan.modules_of(Provider.HUMMING), desc="Loading packed weights", disable=None):
        load_humming(model.get_submodule(spec.name), plan, spec, reader, device)


@torch.no_grad()
def load_planned(model: nn.Module, plan: Plan, device: torch.device) -> None:
    packed = tuple(f"{spec.name}." for spec in plan.modules_of(Provider.HUMMING))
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
        fix = "remove `transforms` from the options, or use --backend pytorch"
        raise refusal("host-unsupported", message, fix)
    load_humming_modules(model, plan, device)
