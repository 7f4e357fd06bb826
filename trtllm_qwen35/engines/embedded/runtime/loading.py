"""Gives a Transformers skeleton its weights: decoded ones as state, and packed ones as modules."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ....checkpoint.config import LINEAR_ATTENTION
from ....checkpoint.layout import EMBEDDING, LM_HEAD
from ....formats import Linear
from ....layers.decoding import DecodingExperts, DecodingLinear
from ....layers.humming.modules import humming_module, load_humming
from ....planning.choice import Provider
from ....planning.modules import ModuleSpec
from ....planning.plan import Plan
from ....weights import repack
from ....weights.codecs import dequantize, read_plain
from ....weights.reader import Reader
from .placement import Placement

State = dict[str, torch.Tensor]
# Qwen3-Next's projections, with the two of Qwen3.5's that each holds.
_FUSED = (("qkvz", ("qkv", "z"), repack.pack_qkvz), ("ba", ("b", "a"), repack.pack_ba))


class Interleaved(nn.Module):
    """Two projections as Qwen3-Next's one. Their outputs are re-ordered, since packed rows can't be."""

    def __init__(
        self, first: nn.Module, second: nn.Module, pack: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    ) -> None:
        super().__init__()
        self.first, self.second, self.pack = first, second, pack

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        by_row = (part(inputs).movedim(-1, 0) for part in (self.first, self.second))
        return self.pack(*by_row).movedim(0, -1).contiguous()


class Qwen3NextMoeBlock(nn.Module):
    """Replaces Transformers 4.57's MoE block, which calls its experts one by one."""

    def __init__(self, block: Any, experts: nn.Module) -> None:
        super().__init__()
        self.top_k, self.gate, self.experts = block.top_k, block.gate, experts
        self.shared_expert, self.shared_expert_gate = block.shared_expert, block.shared_expert_gate

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        x = hidden_states.flatten(0, -2)
        scores, top_k_index = self.gate(x).float().topk(self.top_k)
        routed = self.experts(x, top_k_index, scores.softmax(-1))
        return (routed + self.shared_expert_gate(x).sigmoid() * self.shared_expert(x)).view_as(hidden_states)


class WeightLoader:
    def __init__(self, model: Any, plan: Plan, placement: Placement) -> None:
        self.model, self.plan, self.placement, self.reader = model, plan, placement, Reader()
        self.dtype = getattr(torch, plan.dtype)
        self.expected: State = model.state_dict()
        self.state: State = {}

    def _decoded(self, linear: Linear) -> torch.Tensor:
        return dequantize(linear, self.reader, self.dtype).to(self.placement.of(linear.name))

    def _packed_module(self, spec: ModuleSpec) -> nn.Module:
        device = self.placement.of(spec.name)
        if spec.kernel.provider is Provider.DECODED:
            parts = [DecodingLinear(part, self.reader, device) for part in spec.parts]
            return DecodingExperts(parts) if spec.is_experts else parts[0]
        return load_humming(humming_module(spec), self.plan, spec, self.reader, device)

    def _module(self, spec: ModuleSpec, name: str) -> nn.Module:
        """Builds the module that will be the model's submodule `name`, and adds its tensors to the state."""
        if spec.kernel.keeps_packed:
            module = self._packed_module(spec)
            self.state |= module.state_dict(prefix=f"{name}.")
            return module
        (linear,) = spec.parts
        self.state[f"{name}.weight"] = self._decoded(linear)
        return nn.Linear(linear.columns, linear.rows, bias=False, device="meta")

    def _load_experts(self, spec: ModuleSpec) -> None:
        names = (f"{spec.name}.gate_up_proj", f"{spec.name}.down_proj")
        stacked = names[0] in self.expected
        if spec.kernel.keeps_packed and stacked:
            self.model.set_submodule(spec.name, self._module(spec, spec.name))
        elif spec.kernel.keeps_packed:
            name = spec.name.rpartition(".")[0]
            block = Qwen3NextMoeBlock(self.model.get_submodule(name), self._module(spec, spec.name))
            self.model.set_submodule(name, block)
        elif stacked:
            decoded, device = map(self._decoded, spec.parts), self.placement.of(spec.name)
            stacks = [
                torch.empty_like(self.expected[name], dtype=self.dtype, device=device) for name in names
            ]
            for gate_up, down in zip(*stacks, strict=True):
                for rows in (*gate_up.chunk(2), down):
                    rows.copy_(next(decoded))
            self.state |= zip(names, stacks, strict=True)
        else:
            self.state |= {f"{part.name}.weight": self._decoded(part) for part in spec.parts}

    def _load_fused(self, stem: str, specs: dict[str, ModuleSpec]) -> None:
        """Loads Qwen3-Next's fused input projections, and removes their parts from `specs`."""
        for fused, leaves, pack in _FUSED:
            name, pair = f"{stem}{fused}", [specs.pop(f"{stem}{leaf}") for leaf in leaves]
            interleave = functools.partial(pack, self.plan.checkpoint.config)
            if any(spec.kernel.keeps_packed for spec in pair):
                first, second = map(self._module, pair, (f"{name}.first", f"{name}.second"))
                self.model.set_submodule(name, Interleaved(first, second, interleave))
            else:
                self.state[f"{name}.weight"] = interleave(*(self._decoded(spec.parts[0]) for spec in pair))

    def load(self) -> None:
        config, specs = self.plan.checkpoint.config, {spec.name: spec for spec in self.plan.modules}
        for name, stored in self.plan.checkpoint.tensors.plain.items():
            self.state[name] = read_plain(stored, self.reader).to(self.placement.of(name), self.dtype)
        for index, kind in enumerate(config.layer_types):
            stem = f"model.layers.{index}.linear_attn.in_proj_"
            if kind == LINEAR_ATTENTION and f"{stem}qkvz.weight" in self.expected:
                self._load_fused(stem, specs)
        for name, spec in specs.items():
            if spec.is_experts:
                self._load_experts(spec)
            elif spec.kernel.keeps_packed:
                self.model.set_submodule(name, self._module(spec, name))
            else:
                self.state[f"{name}.weight"] = self._decoded(spec.parts[0])
        if config.tie_word_embeddings:
            self.state[f"{LM_HEAD}.weight"] = self.state[EMBEDDING]
        self.model.load_state_dict(self.state, strict=True, assign=True)
        if config.tie_word_embeddings:
            self.model.lm_head.weight = self.model.model.embed_tokens.weight
