"""Inputs for each fused kernel, at the released models' shapes. This runs in a process that has Triton set
up.

A case returns its results, with every tensor that it may write, from the kernels or from their plain forms.
"""

import functools

import torch

from trtllm_qwen35.layers.fused import attention, delta_rule, experts
from trtllm_qwen35.planning.state import StateSpec
from trtllm_qwen35.sampling.fused import FusedSampler
from trtllm_qwen35.sampling.sampler import Sampler
from trtllm_qwen35.sampling.settings import Sampling

VOCAB_SIZE = 248320


def _function(module, name, is_fused):
    return getattr(module, name if is_fused else f"plain_{name}")


def _strided(rows, columns, dtype):
    """As a slice of a wider product's output."""
    return torch.randn(rows, columns + 16).to(dtype)[:, :columns]


def gated_delta(is_fused, dtype, heads, state_dtype, tokens):
    """One sequence pads the batch. With drafts, two layers are verified and then committed together."""
    spec, layers = StateSpec(2, *heads, 128, 128, 3, "", ""), 2 if tokens > 1 else 1
    slots, (channels, _) = torch.tensor([2, 0, -1], dtype=torch.int32), spec.conv_shape
    windows = torch.randn(layers, 4, *spec.conv_shape).to(dtype)
    states = (torch.randn(layers, 4, *spec.recurrent_shape) / 4).to(state_dtype)
    shapes = (channels,), (heads[0], 128), (heads[1], 128), (heads[1],), (heads[1],)
    kinds = dtype, dtype, dtype, torch.float32, torch.float32
    kept = [
        torch.zeros(layers, 4, tokens, *shape, dtype=kind) for shape, kind in zip(shapes, kinds, strict=True)
    ]
    updates, outputs = delta_rule.Updates(*kept, torch.zeros(4, dtype=torch.int32)), []
    for layer in range(layers):
        qkvz, ba = (
            _strided(3 * tokens, channels + heads[1] * 128, dtype),
            _strided(3 * tokens, 2 * heads[1], dtype),
        )
        conv, norm = (torch.randn(channels, 4) / 2).to(dtype), torch.randn(128).to(dtype)
        weights = delta_rule.DeltaWeights(
            conv, torch.randn(heads[1]), 4 * torch.randn(heads[1]) - 3, norm, 1e-6
        )
        own = delta_rule.Updates(*(part[layer] for part in kept), updates.slots) if tokens > 1 else None
        convolved = _function(delta_rule, "convolve", is_fused)(spec, qkvz, conv, windows[layer], slots, own)
        step = _function(delta_rule, "delta_rule", is_fused)
        outputs += [convolved, step(spec, convolved, qkvz, ba, weights, states[layer], slots, own)]
    if tokens > 1:
        accepted = torch.tensor([tokens, 2, 1], dtype=torch.int32)
        _function(delta_rule, "commit", is_fused)(spec, windows, states, updates, accepted)
    return [*outputs, windows, states, *updates]


def gated_attention(is_fused, dtype, heads, kv_heads, has_axes):
    projected, attended = _strided(3, 2 * (heads + kv_heads) * 256, dtype), _strided(3, heads * 256, dtype)
    angles = 6 * torch.rand(50, 32)
    norms, axes = torch.randn(2, 256).to(dtype), torch.arange(32) % 3 if has_axes else None
    weights = attention.AttentionWeights(*norms, 1e-6, torch.stack((angles.cos(), angles.sin()), 1), axes)
    positions = torch.randint(50, (3, 3), dtype=torch.int32).T[: 3 if has_axes else 1]
    return [
        _function(attention, "prepare_attention", is_fused)(projected, positions, heads, weights),
        _function(attention, "gate_attention", is_fused)(attended, projected, heads),
    ]


def routed_experts(is_fused, dtype, tokens, hidden, count, top_k, local):
    """The logits are coarse, so that many are equal. The last token pads the batch, and has NaN."""
    x, logits = _strided(tokens, hidden, dtype), _strided(tokens, count, dtype)
    logits.mul_(4).round_().div_(4)[-1, 1:] = torch.nan if tokens > 1 else 0
    routing = _function(experts, "route", is_fused)(x, logits, top_k, local.start, len(local))
    routed, shared, gate = (_strided(*shape, dtype) for shape in (routing.inputs.shape, x.shape, (tokens, 1)))
    used = int(routing.offsets[-1].clamp(0, len(routed)))
    routed[used:] = torch.nan
    return [
        routing.inputs[:used],
        *routing[1:],
        _function(experts, "swiglu", is_fused)(_strided(tokens * top_k, 1024, dtype)),
        _function(experts, "combine", is_fused)(routed, routing.rows, routing.shares, shared, gate),
    ]


_SETTINGS = (
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.5, "logit_bias": {3: 30.0}, "frequency_penalty": 9.0},
    {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5},
    {"temperature": 2.0, "top_k": 100, "logit_bias": {5: -1e30}},
    {"temperature": 1.5, "top_k": 3},
    {"temperature": 1.5, "min_p": 0.05},
    {"temperature": 1.2, "top_p": 0.7},
    {"temperature": 1.0, "top_k": 5000, "top_p": 0.9},
    {"temperature": 1.0},
)


def sampling(is_fused, dtype, vocab_size, positions, steps, replies):
    """Drafts are the likeliest tokens, so that some are accepted. Every other step has masks."""
    sampler, results = (FusedSampler if is_fused else Sampler)(replies, vocab_size, torch.empty(0).device), []
    for slot, settings in enumerate(_SETTINGS[:replies]):
        sampler.start(slot, Sampling(**settings, seed=slot), list(range(0, vocab_size, 3)))
    slots = torch.arange(replies).flip(0)
    for step in range(steps):
        logits = (3 * torch.randn(replies, positions, vocab_size + 8)).bfloat16().to(dtype)
        drafts = logits[:, :-1, :vocab_size].argmax(2).int()
        shape = (replies, positions, -(-vocab_size // 32))
        masks = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32) if step % 2 else None
        results += sampler.sample(logits, slots, drafts, masks, sampler.all_work)
    return [*results, sampler.tables.counts, sampler.tables.lengths]


case = functools.partial
F32, BF16 = torch.float32, torch.bfloat16
CASES = {
    "delta 27B": case(gated_delta, heads=(16, 48), state_dtype=F32, tokens=1),
    "delta 27B at TP 8, drafts": case(gated_delta, heads=(2, 6), state_dtype=F32, tokens=4),
    "delta 35B at TP 4, 16-bit state": case(gated_delta, heads=(4, 8), state_dtype=BF16, tokens=1),
    "delta 122B at TP 16, drafts, 16-bit state": case(gated_delta, heads=(1, 4), state_dtype=BF16, tokens=2),
    "delta 2B at TP 8": case(gated_delta, heads=(2, 2), state_dtype=F32, tokens=1),
    "attention 27B": case(gated_attention, heads=24, kv_heads=4, has_axes=False),
    "attention 35B, images": case(gated_attention, heads=16, kv_heads=2, has_axes=True),
    "experts 35B": case(routed_experts, tokens=1, hidden=2048, count=256, top_k=8, local=range(256)),
    "experts 122B at EP 4": case(
        routed_experts, tokens=11, hidden=3072, count=256, top_k=8, local=range(64, 128)
    ),
    "experts 397B": case(routed_experts, tokens=4, hidden=4096, count=512, top_k=10, local=range(512)),
    "experts, pruned": case(routed_experts, tokens=9, hidden=200, count=24, top_k=3, local=range(12, 24)),
    "sampling, drafts": case(sampling, vocab_size=VOCAB_SIZE, positions=2, steps=2, replies=3),
    "sampling": case(sampling, vocab_size=9000, positions=1, steps=4, replies=9),
    "sampling, small vocabulary": case(sampling, vocab_size=272, positions=4, steps=2, replies=9),
}


def results(name, is_fused, dtype):
    torch.manual_seed(0)
    return CASES[name](is_fused, dtype)
