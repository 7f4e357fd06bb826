"""The text model, without caches, in ops that AutoDeploy knows how to give caches to.

Parameters have the checkpoint's canonical names, and are on the meta device until `loading` fills them.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....checkpoint.config import LINEAR_ATTENTION, TextConfig
from ....layers.humming.modules import humming_module
from ....planning.choice import Provider
from ....planning.modules import ModuleSpec
from ....planning.plan import Plan
from . import ops, rotary
from .linears import HostExperts, HostLinear, unfilled


class Output(NamedTuple):
    logits: Tensor


class Norm(nn.Module):
    """An RMSNorm with a float32 weight, so that the 1 which the loader adds to most costs no precision."""

    def __init__(self, width: int, config: TextConfig) -> None:
        super().__init__()
        self.weight, self.eps = unfilled(width), config.rms_norm_eps

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        normal = F.rms_norm(x.float(), self.weight.shape, self.weight, self.eps)
        return (normal if gate is None else normal * F.silu(gate.float())).to(x.dtype)


def _module_for(module: ModuleSpec, dtype: torch.dtype) -> nn.Module:
    if module.kernel.provider is Provider.HUMMING:
        with torch.device("meta"):
            return humming_module(module)
    return HostExperts(module, dtype) if module.is_experts else HostLinear(module, dtype)


class _Block(nn.Module):
    """A module with a child for each of the plan's modules that lies directly under its name."""

    def __init__(self, plan: Plan, name: str) -> None:
        super().__init__()
        self.sizes = plan.checkpoint.config
        for module in plan.modules:
            parent, _, leaf = module.name.rpartition(".")
            if parent == name:
                self.add_module(leaf, _module_for(module, getattr(torch, plan.dtype)))

    def project(self, leaf: str, x: Tensor) -> Tensor:
        return self.get_submodule(leaf)(x)


class Attention(_Block):
    def __init__(self, plan: Plan, name: str) -> None:
        super().__init__(plan, name)
        self.q_norm, self.k_norm = (Norm(self.sizes.head_dim, self.sizes) for _ in range(2))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        width, rope_dim, host = self.sizes.head_dim, cos.shape[-1], torch.ops.auto_deploy
        q, gate = self.project("q_proj", x).unflatten(2, (-1, 2 * width)).chunk(2, dim=3)
        k, v = (self.project(leaf, x).unflatten(2, (-1, width)) for leaf in ("k_proj", "v_proj"))
        q, k = self.q_norm(q), self.k_norm(k)
        # They must be contiguous, because the op that replaces this one for 16-bit models takes views of
        # them.
        heads = (q[..., :rope_dim].contiguous(), k[..., :rope_dim].contiguous())
        q_rotated, k_rotated = host.torch_rope_with_explicit_cos_sin(*heads, cos, sin, 2)
        q, k = torch.cat((q_rotated, q[..., rope_dim:]), 3), torch.cat((k_rotated, k[..., rope_dim:]), 3)
        out = host.torch_attention(q, k, v, is_causal=True, scale=width**-0.5, layout="bsnd")
        return self.project("o_proj", (out * gate.sigmoid()).flatten(2))


class GatedDeltaNet(_Block):
    def __init__(self, plan: Plan, name: str) -> None:
        super().__init__(plan, name)
        sizes = self.sizes
        self.state_dtype, self.uses_hosts_ops = plan.state.dtype, ops.uses_hosts_ops()
        shape = (sizes.conv_dim, 1, sizes.linear_conv_kernel_dim)
        self.conv1d = nn.ParameterDict({"weight": unfilled(*shape, dtype=getattr(torch, plan.dtype))})
        self.A_log, self.dt_bias = (unfilled(sizes.linear_num_value_heads) for _ in range(2))
        self.norm = Norm(sizes.linear_value_head_dim, sizes)

    def _convolve(self, x: Tensor) -> Tensor:
        weight = self.conv1d["weight"]
        if not self.uses_hosts_ops:
            return ops.convolution(x, weight)
        padding, groups = weight.shape[2] - 1, weight.shape[0]
        out = torch.ops.auto_deploy.torch_causal_conv1d(x, weight, None, 1, padding, 1, groups, "zeros")
        return F.silu(out)

    def _recur(self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> Tensor:
        if not self.uses_hosts_ops:
            return ops.delta_rule(q, k, v, a, b, self.A_log, self.dt_bias, self.state_dtype)
        return torch.ops.auto_deploy.torch_gated_delta_rule(q, k, v, a, b, self.A_log, self.dt_bias)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        sizes = self.sizes
        qkv, z, a, b = (self.project(f"in_proj_{part}", x) for part in ("qkv", "z", "a", "b"))
        q, k, v = self._convolve(qkv).split((sizes.key_dim, sizes.key_dim, sizes.value_dim), dim=2)
        q, k = (t.unflatten(2, (-1, sizes.linear_key_head_dim)) for t in (q, k))
        v, z = (t.unflatten(2, (-1, sizes.linear_value_head_dim)) for t in (v, z))
        return self.project("out_proj", self.norm(self._recur(q, k, v, a, b), z).flatten(2))


class Mlp(_Block):
    def forward(self, x: Tensor) -> Tensor:
        return self.project("down_proj", F.silu(self.project("gate_proj", x)) * self.project("up_proj", x))


class Moe(_Block):
    def __init__(self, plan: Plan, name: str) -> None:
        super().__init__(plan, name)
        self.shared_expert = Mlp(plan, f"{name}.shared_expert")

    def forward(self, x: Tensor) -> Tensor:
        scores, chosen = self.project("gate", x).float().topk(self.sizes.num_experts_per_tok)
        routed = self.get_submodule("experts")(x, chosen, scores.softmax(-1))
        return routed + self.project("shared_expert_gate", x).sigmoid() * self.shared_expert(x)


class Layer(nn.Module):
    def __init__(self, plan: Plan, index: int) -> None:
        super().__init__()
        config, name = plan.checkpoint.config, f"model.layers.{index}"
        linear = config.layer_types[index] == LINEAR_ATTENTION
        self.mixer, kind = ("linear_attn", GatedDeltaNet) if linear else ("self_attn", Attention)
        self.add_module(self.mixer, kind(plan, f"{name}.{self.mixer}"))
        self.mlp = (Moe if config.num_experts else Mlp)(plan, f"{name}.mlp")
        self.input_layernorm = Norm(config.hidden_size, config)
        self.post_attention_layernorm = Norm(config.hidden_size, config)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.get_submodule(self.mixer)(self.input_layernorm(x), cos, sin)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        config = plan.checkpoint.config
        table = unfilled(config.vocab_size, config.hidden_size, dtype=getattr(torch, plan.dtype))
        self.embed_tokens = nn.ParameterDict({"weight": table})
        self.layers = nn.ModuleList(Layer(plan, index) for index in range(config.num_hidden_layers))
        self.norm = Norm(config.hidden_size, config)
        self.frequencies, self.magnitude = unfilled(rotary.width(config)), rotary.magnitude(config)

    def forward(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        x = F.embedding(input_ids, self.embed_tokens["weight"])
        angles = position_ids[..., None].float() * self.frequencies
        cos, sin = angles.cos() * self.magnitude, angles.sin() * self.magnitude
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.norm(x)


class Qwen35ForCausalLM(_Block):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, "")
        self.model = Decoder(plan)

    def forward(self, input_ids: Tensor, position_ids: Tensor) -> Output:
        x = self.model(input_ids, position_ids)
        if self.sizes.tie_word_embeddings:
            return Output(F.linear(x, self.model.embed_tokens["weight"]))
        return Output(self.project("lm_head", x))
