"""Pairs each fused path with the unfused one, on one of the model's own layers and on random inputs.

A trial touches no request's state, and joins no collective, so one rank may fail it alone.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from tensorrt_llm._torch.distributed import AllReduceParams
from tensorrt_llm._torch.models.modeling_qwen3_next import fused_qkvzba_split_reshape_cat
from tensorrt_llm._torch.modules.fla.fused_sigmoid_gating_recurrent import (
    fused_sigmoid_gating_delta_rule_update,
)
from tensorrt_llm._torch.modules.mamba.causal_conv1d import causal_conv1d_update
from torch import Tensor

from .....layers.fused import attention, delta_rule
from .....planning.state import StateSpec
from .....sampling.fused import FusedSampler
from .....sampling.sampler import Sampler
from .....sampling.settings import GREEDY, Sampling
from ..speculation.replay import Replay
from ..state import Pools

Path = Callable[[], Sequence[Tensor]]
"""A path returns every tensor that it computes or changes."""


class Trial(NamedTuple):
    fused: Path
    unfused: Path


def random(like: Tensor, *shape: int) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, device="cpu").to(like)


def _split(layer: Any, spec: StateSpec, qkvz: Tensor, ba: Tensor) -> Sequence[Tensor]:
    """Returns `mixed_qkv`, `z`, `b` and `a`, as the host's forward pass makes them."""
    if spec.value_heads // spec.key_heads in (1, 2, 4):
        sizes = spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim
        return fused_qkvzba_split_reshape_cat(qkvz, ba, *sizes)
    query, key, value, *gates = layer.fix_query_key_value_ordering(qkvz, ba)
    return torch.cat([part.flatten(1) for part in (query, key, value)], dim=1), *gates


def _hosts_update(
    layer: Any, spec: StateSpec, pools: Pools, slots: Tensor, mixed_qkv: Tensor, a: Tensor, b: Tensor
) -> Tensor:
    convolved = causal_conv1d_update(
        mixed_qkv, pools[0], layer.conv1d.weight, None, layer.activation, conv_state_indices=slots
    )
    width = spec.key_heads * spec.key_dim
    q, k, v = (
        part.view(len(slots), 1, -1, spec.key_dim)
        for part in convolved.tensor_split((width, 2 * width), dim=1)
    )
    return fused_sigmoid_gating_delta_rule_update(
        A_log=layer.A_log, dt_bias=layer.dt_bias, q=q, k=k, v=v, a=a, b=b,
        initial_state_source=pools[1], initial_state_indices=slots,
        use_qk_l2norm_in_kernel=True, softplus_beta=1.0, softplus_threshold=20.0,
    )  # fmt: skip


def gated_delta(layer: Any, spec: StateSpec, tokens: int, batch: int) -> Trial:
    """With several tokens a sequence, the trial is a verify pass and its commit, in a model of one layer."""
    spec, (windows, states) = dataclasses.replace(spec, layers=1), layer.state.of_layer(layer)
    qkvz = random(windows, batch * tokens, spec.conv_shape[0] + spec.value_heads * spec.value_dim)
    ba = random(windows, batch * tokens, 2 * spec.value_heads)
    indices = torch.arange(batch, device=qkvz.device)
    slots, accepted = (batch - indices).int(), (indices % tokens + 1).flip(0).int()

    def fresh() -> tuple[Pools, Replay]:
        conv_states = random(windows, batch + 1, *spec.conv_shape)
        pools = conv_states, random(states, batch + 1, *spec.recurrent_shape) / 8
        return pools, Replay(spec, batch, tokens, windows)

    def fused(pools: Pools, replay: Replay) -> Sequence[Tensor]:
        outputs = layer.mixed(spec, qkvz, ba, pools, slots, replay.updates(0) if tokens > 1 else None)
        if tokens > 1:
            delta_rule.commit(spec, pools[0][None], pools[1][None], replay.updates(slice(None)), accepted)
        return outputs, *pools

    def unfused(pools: Pools, replay: Replay) -> Sequence[Tensor]:
        mixed_qkv, z, b, a = _split(layer, spec, qkvz, ba)
        if tokens > 1:
            outputs = replay.verify(0, layer, *pools, mixed_qkv, a, b, slots)
            replay.commit(accepted, [pools])
        else:
            outputs = _hosts_update(layer, spec, pools, slots, mixed_qkv, a, b)
        normed = layer.norm(outputs.reshape(-1, spec.value_dim), z.reshape(-1, spec.value_dim))
        return normed.view(len(qkvz), -1), *pools

    return Trial(functools.partial(fused, *fresh()), functools.partial(unfused, *fresh()))


def gated_attention(layer: Any, batch: int) -> Trial:
    like, heads, rope = layer.q_norm.weight, layer.num_heads, layer.rotary_emb
    projected = random(like, batch, 2 * (layer.q_size + layer.kv_size))
    attended = random(like, batch, layer.q_size)
    shape = (3, 1, batch) if hasattr(rope, "axes") else (1, batch)
    positions = (random(like, *shape).abs() * 97).int() % rope.max_positions

    def unfused() -> Sequence[Tensor]:
        with_gates, keys, values = projected.split((2 * layer.q_size, layer.kv_size, layer.kv_size), dim=1)
        queries, gates = (
            half.reshape(batch, -1) for half in with_gates.view(batch, heads, -1).chunk(2, dim=2)
        )
        rotated = layer.apply_rope(queries, keys, values, positions)
        return torch.cat(rotated, dim=1), attended * gates.sigmoid()

    return Trial(
        lambda: (layer.prepared(projected, positions), attention.gate_attention(attended, projected, heads)),
        unfused,
    )


def routed_experts(block: Any, batch: int) -> Trial:
    """The router's logits are made never to tie, since the two paths break a tie differently."""
    x, experts = random(block.gate.weight, batch, block.hidden_dim), block.num_experts
    ranks = random(torch.empty(0), batch, experts).argsort(1).to(x.device)
    logits = ((ranks - (experts - 128)).clamp_min(0) / 32).to(x.dtype)
    metadata = SimpleNamespace(all_rank_num_tokens=None)
    on_this_rank = AllReduceParams(enable_allreduce=False)

    def routed(forward: Callable[[], Tensor]) -> Sequence[Tensor]:
        with block.gate.register_forward_hook(lambda *_: logits):
            return [forward()]

    return Trial(
        functools.partial(routed, lambda: block.fused(x)),
        functools.partial(routed, lambda: block(x, metadata, all_reduce_params=on_this_rank)),
    )


def sampling(like: Tensor, vocab_size: int, positions: int, batch: int) -> Trial:
    """Returns a trial whose replies take turns at Qwen's recommended settings, greedy and other filters."""
    kinds = (
        Sampling(temperature=1.0, top_k=20, top_p=0.95, presence_penalty=1.5),
        GREEDY,
        Sampling(temperature=0.7, top_k=50, repetition_penalty=1.2, logit_bias={1: 4.0}),
        Sampling(temperature=1.0, min_p=0.05),
    )
    logits = 3 * random(like.float(), batch, positions, vocab_size)
    slots = torch.arange(batch, device=like.device)
    drafts = logits[:, :-1].argmax(2).int()
    words = random(logits, batch, positions, -(-vocab_size // 32)).view(torch.int32) | 1 << 16
    masks = words if positions > 1 or batch > 1 else None

    def path(sampler: Sampler) -> Path:
        batch_settings = [dataclasses.replace(kinds[slot % len(kinds)], seed=slot) for slot in range(batch)]
        for slot, settings in enumerate(batch_settings):
            sampler.start(slot, settings, range(0, vocab_size, 64))
        work = sampler.all_work if positions > 1 else sampler.work_for(batch_settings)
        return lambda: sampler.sample(logits, slots, drafts, masks, work)

    return Trial(*(path(kind(batch, vocab_size, like.device)) for kind in (FusedSampler, Sampler)))


def rounded_linear(weight: Tensor, rounded: Any, batch: int) -> Trial:
    x = random(weight, batch, weight.shape[1])
    return Trial(lambda: [rounded(x)], lambda: [torch.nn.functional.linear(x, weight)])
