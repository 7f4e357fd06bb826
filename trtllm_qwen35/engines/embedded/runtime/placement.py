"""Which devices the model is on, and moving activations between them."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ....hosts.gpus import Gpu
from ....planning.footprint import text_model_bytes
from ....planning.plan import Plan
from ..spreading import spread

_LAYER = re.compile(r"model\.layers\.(\d+)\.")


@dataclass(frozen=True)
class Devices:
    all: tuple[torch.device, ...]
    free_bytes: tuple[int, ...] = (0,)
    gpu: Gpu | None = None
    """The lowest SM and the total free memory of the devices."""


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def find_devices(device: torch.device | str) -> Devices:
    """`cuda` stands for every visible GPU, the current one first, and `cuda:1` for that one alone."""
    device = torch.device(device)
    if device.type != "cuda":
        return Devices((device,))
    indices = [torch.cuda.current_device() if device.index is None else device.index]
    if device.index is None:
        indices += [index for index in range(torch.cuda.device_count()) if index not in indices]
    free = tuple(torch.cuda.mem_get_info(index)[0] for index in indices)
    oldest = min(map(torch.cuda.get_device_properties, indices), key=lambda card: (card.major, card.minor))
    name = f"{len(indices)} x {oldest.name}" if len(indices) > 1 else oldest.name
    gpu = Gpu(name, 10 * oldest.major + oldest.minor, sum(free))
    return Devices(tuple(torch.device("cuda", index) for index in indices), free, gpu)


@dataclass(frozen=True)
class Placement:
    first: torch.device
    """This device has the embeddings and the head, so that tokens go in and logits come out in one place."""
    layers: tuple[torch.device, ...]

    def of(self, name: str) -> torch.device:
        match = _LAYER.match(name)
        return self.layers[int(match[1])] if match else self.first


def place(plan: Plan, devices: Devices) -> Placement:
    sizes = text_model_bytes(plan)
    layers = [0] * plan.checkpoint.config.num_hidden_layers
    for name, count in sizes.items():
        if match := _LAYER.match(name):
            layers[int(match[1])] += count
    chosen = spread(sum(sizes.values()) - sum(layers), layers, devices.free_bytes)
    return Placement(devices.all[0], tuple(devices.all[index] for index in chosen))


def _moved(value: Any, device: torch.device) -> Any:
    """Moves nested tensors to `device`. Caches stay: each layer's part is made where its first states are."""
    if type(value) in (tuple, list):
        return type(value)(_moved(item, device) for item in value)
    if type(value) is dict:
        return {key: _moved(item, device) for key, item in value.items()}
    return value.to(device) if isinstance(value, torch.Tensor) else value


def _move_inputs(device: torch.device, _module: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return _moved((args, kwargs), device)


def connect(model: Any, placement: Placement) -> None:
    model.model.rotary_emb.to(placement.first)
    if set(placement.layers) == {placement.first}:
        return
    stages = (*zip(model.model.layers, placement.layers, strict=True), (model.model.norm, placement.first))
    for module, device in stages:
        module.register_forward_pre_hook(functools.partial(_move_inputs, device), with_kwargs=True)
