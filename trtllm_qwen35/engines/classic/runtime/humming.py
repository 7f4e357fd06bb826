"""Puts Humming's layers inside the host's modules, which go on dividing and summing among ranks."""

from typing import Any

import torch
from tensorrt_llm._torch.modules.linear import UnquantizedLinearMethod
from torch import Tensor, nn

from ....layers.humming import HummingExperts
from ....planning.modules import ModuleSpec
from ....weights.packed import ExpertShard


class HummingMethod(UnquantizedLinearMethod):
    """Runs a linear on Humming. The host sees it as unquantized: it takes and gives the model's dtype."""

    def apply(self, module: Any, input: Tensor, bias: None, *_: Any, **__: Any) -> Tensor:
        return module.humming(input)


def use_humming(linear: Any, packed: nn.Module) -> None:
    """Makes a `Linear` or `LMHead` run `packed`. The host still reads `weight`'s dtype and device."""
    linear.humming = packed
    linear.weight = nn.Parameter(torch.empty(0, dtype=linear.dtype), requires_grad=False)
    linear.register_parameter("bias", None)
    linear.quant_method, linear._weights_created = HummingMethod(), True


class RoutedExperts(nn.Module):
    """Humming's experts, built and called like the host's `create_moe`. The MoE block sums over the ranks."""

    def __init__(self, spec: ModuleSpec, *, routing_method: Any, model_config: Any, **_: Any) -> None:
        super().__init__()
        mapping = model_config.mapping
        self.shard = ExpertShard(mapping.moe_ep_rank * spec.copies, mapping.moe_tp_rank, mapping.moe_tp_size)
        self.count = spec.copies
        self.routing_method, self.humming = routing_method, HummingExperts(spec, self.shard)

    def forward(self, x: Tensor, router_logits: Tensor, **_: Any) -> Tensor:
        return self.humming(x, *self.routing_method.apply(router_logits))
