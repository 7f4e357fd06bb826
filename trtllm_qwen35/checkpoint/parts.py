"""The tensors that lie beside the text model."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from math import prod

from ..formats import PLAIN, Leaves, Linear, TensorInfo, recognise_any_size


@dataclass(frozen=True, eq=False)
class Part:
    """A model of its own, as far as its tensors alone describe it. Names are canonical."""

    tensors: dict[str, TensorInfo]

    @cached_property
    def linears(self) -> dict[str, Linear]:
        modules: dict[str, Leaves] = defaultdict(dict)
        for name, tensor in self.tensors.items():
            module, _, leaf = name.rpartition(".")
            modules[module][leaf] = tensor
        found = (recognise_any_size(module, modules[module]) for module in sorted(modules))
        return {linear.name: linear for linear in found if linear}

    @cached_property
    def plain(self) -> dict[str, TensorInfo]:
        """Every tensor that is no linear's weight or scale."""
        taken = {tensor for linear in self.linears.values() for tensor in linear.tensors}
        return {name: tensor for name, tensor in self.tensors.items() if tensor not in taken}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def num_parameters(self) -> int:
        count = sum(prod(tensor.shape) for tensor in self.plain.values())
        return count + sum(linear.rows * linear.columns for linear in self.linears.values())

    @property
    def is_quantized(self) -> bool:
        return any(linear.format is not PLAIN for linear in self.linears.values())


class MtpHead(Part):
    """The multi-token prediction head."""

    @property
    def num_layers(self) -> int:
        return len({name.split(".")[2] for name in self.tensors if name.startswith("mtp.layers.")})
