"""A plan in a few lines, and the same as figures."""

import textwrap
from collections import defaultdict
from dataclasses import replace
from math import prod
from typing import Any

from ...checkpoint import Checkpoint
from ...checkpoint.config import FULL_ATTENTION
from ...checkpoint.names import patterns_of
from ...findings import first_few, size
from ...hosts.options.values import Backend
from ...planning.llama_cpp import plan_slots
from ...planning.memory import RESERVE_BYTES, batch_size, estimate_memory
from ...planning.plan import Engine, Plan


def _model(checkpoint: Checkpoint) -> str:
    config = checkpoint.config
    count = sum(prod(tensor.shape) for tensor in checkpoint.tensors.plain.values())
    count += sum(linear.rows * linear.columns for linear in checkpoint.tensors.linears.values())
    count += (
        len(checkpoint.tensors.experts)
        * config.num_experts
        * 3
        * config.moe_intermediate_size
        * config.hidden_size
    )
    facts = [
        f"{count / 1e9:.1f}B parameters" if count >= 1e8 else f"{count / 1e6:.1f}M parameters",
        f"{config.num_hidden_layers} layers ({config.layer_types.count(FULL_ATTENTION)} with full attention)",
        f"{config.num_experts} experts" if config.num_experts else "dense",
    ]
    if checkpoint.has_vision:
        facts.append("vision tower")
    if checkpoint.has_mtp:
        facts.append("MTP head")
    return f"{checkpoint.architecture}: {', '.join(facts)}"


def describe_target(plan: Plan) -> str:
    target = plan.target
    ranks = target.options.tp_size * target.options.pp_size
    gpus = f", on {ranks} x {target.gpu.name} ({size(target.gpu.memory_bytes)})" if target.gpu else ""
    if target.backend is Backend.TRANSFORMERS:
        return f"the embedded engine{gpus}"
    if target.backend is Backend.LLAMA_CPP:
        return f"llama.cpp{gpus}"
    whose = "its own Qwen3.5" if target.native else "this package's Qwen3.5"
    return f"{target.host}, {target.backend.value} backend, {whose}{gpus}"


def _kernels(plan: Plan) -> dict[str, list[str]]:
    """Each kernel, with the kinds of layer that get it."""
    layers: dict[str, list[str]] = defaultdict(list)
    for unit in plan.units:
        layers[unit.kernel.describe(unit)].append(unit.name)
    return {kernel: patterns_of(layers[kernel]) for kernel in sorted(layers, key=str.lower)}


def _kernel_lines(kernels: dict[str, list[str]]) -> str:
    lines = (f"{kernel}: {', '.join(layers)}" for kernel, layers in kernels.items())
    return "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines)


def summarize(plan: Plan) -> tuple[tuple[tuple[str, str], ...], dict[str, Any]]:
    checkpoint, options, needs = plan.checkpoint, plan.target.options, estimate_memory(plan)
    stored, batch = checkpoint.bytes_by_format(), batch_size(plan, needs)
    dequantized = patterns_of(unit.name for unit in plan.units if unit.dequantized)
    tokens, largest = needs.longest_context(batch, options.memory_fraction), needs.largest_batch()
    longest = tokens and min(tokens, checkpoint.config.longest_context)
    kernels = _kernels(plan)
    kv_type = "FP8" if plan.fp8_kv_cache else plan.dtype
    lines = [
        ("model", _model(checkpoint)),
        ("target", describe_target(plan)),
        ("stored", ", ".join(f"{size(count)} {kind.name}" for kind, count in stored.most_common())),
        ("kernels", _kernel_lines(kernels)),
        ("dequantized", first_few(dequantized, 6) or "nothing"),
        ("weights", f"{size(needs.weights)} a GPU, and about {size(RESERVE_BYTES)} for the runtime"),
        ("state", f"{size(needs.state_per_sequence)} a sequence in {plan.state_dtype}"),
        ("KV cache", f"{size(needs.kv_per_token)} a token in {kv_type}"),
    ]
    if plan.engine is Engine.LLAMA_CPP:
        slots = plan_slots(plan)
        batch, longest, largest = slots.count, slots.context, None
        needs = replace(needs, state_per_sequence=slots.state_per_sequence, kv_per_token=slots.kv_per_token)
        kv_type = "Q8_0" if options.kv_dtype == "fp8" else "float16"
        lines[-2:] = [
            ("state", f"{size(needs.state_per_sequence)} a sequence in float32"),
            ("KV cache", f"{size(needs.kv_per_token)} a token in {kv_type}"),
            ("serves", f"{batch} sequences of {longest} tokens, in {size(slots.nbytes)} with the weights"),
        ]
    elif tokens == 0:
        lines.append(("fits", f"a batch of up to {largest}" if largest else "nothing"))
    elif tokens and plan.target.backend is not Backend.TRANSFORMERS:
        lines[-2] = (
            "state",
            f"{lines[-2][1]}; {size(batch * needs.state_per_sequence)} for max_batch_size {batch}",
        )
        lines[-1] = (
            "KV cache",
            f"{lines[-1][1]}; {size(tokens * needs.kv_per_token)} for {tokens} tokens in all",
        )
        lines.append(
            ("fits", f"a context of up to {longest} tokens at that batch size; a batch of up to {largest}")
        )
    figures = {
        "architecture": checkpoint.architecture,
        "bytes_by_format": {kind.name: count for kind, count in stored.items()},
        "kernels": kernels,
        "dequantized": dequantized,
        "memory": {
            "weights": needs.weights,
            "state_per_sequence": needs.state_per_sequence,
            "workspace_per_sequence": needs.workspace_per_sequence,
            "kv_per_token": needs.kv_per_token,
            "kv_dtype": kv_type.lower(),
            "max_batch_size": batch,
            "longest_context": longest,
            "largest_batch": largest,
        },
    }
    return tuple(lines), figures
