"""Summarizes a plan as a few lines of text, and as figures for `--json`."""

import textwrap
from collections import defaultdict
from typing import Any

from ...checkpoint import Checkpoint
from ...checkpoint.config import FULL_ATTENTION
from ...checkpoint.names import patterns_of
from ...engines.base import Deployment
from ...findings import first_few, size
from ...planning.memory import RESERVE_BYTES
from ...planning.plan import Plan


def _model(checkpoint: Checkpoint) -> str:
    config = checkpoint.config
    count = checkpoint.num_parameters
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


def describe_target(deployment: Deployment) -> str:
    target = deployment.plan.target
    ranks = target.options.tp_size * target.options.pp_size
    gpus = f", on {ranks} x {target.gpu.name} ({size(target.gpu.memory_bytes)})" if target.gpu else ""
    return deployment.engine.describe(target) + gpus


def _kernels(plan: Plan) -> dict[str, list[str]]:
    """Each kernel, with the kinds of layer that get it."""
    layers: dict[str, list[str]] = defaultdict(list)
    for module in plan.modules:
        layers[module.kernel.label].append(module.name)
    return {kernel: patterns_of(layers[kernel]) for kernel in sorted(layers, key=str.lower)}


def _kernel_lines(kernels: dict[str, list[str]]) -> str:
    lines = (f"{kernel}: {', '.join(layers)}" for kernel, layers in kernels.items())
    return "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines)


def summarize(deployment: Deployment) -> tuple[tuple[tuple[str, str], ...], dict[str, Any]]:
    plan = deployment.plan
    checkpoint, needs, capacity = plan.checkpoint, plan.memory, deployment.engine.capacity(plan)
    stored, kernels = checkpoint.bytes_by_format(), _kernels(plan)
    dequantized = patterns_of(module.name for module in plan.modules if module.dequantized)
    step = f" and {size(needs.step)} for a step" if needs.step else ""
    lines = {
        "model": _model(checkpoint),
        "target": describe_target(deployment),
        "stored": ", ".join(f"{size(count)} {kind.name}" for kind, count in stored.most_common()),
        "kernels": _kernel_lines(kernels),
        "dequantized": first_few(dequantized, 6) or "nothing",
        "weights": f"{size(needs.weights)} a GPU, and about {size(RESERVE_BYTES)} for the runtime{step}",
        "state": f"{size(needs.state_per_sequence)} a sequence in {plan.state.dtype}",
        "KV cache": f"{size(needs.kv_per_token)} a token in {capacity.kv_dtype}",
    }
    for name, more in capacity.lines.items():
        lines[name] = f"{lines[name]}; {more}" if name in lines else more
    figures = {
        "architecture": checkpoint.architecture,
        "bytes_by_format": {kind.name: count for kind, count in stored.items()},
        "kernels": kernels,
        "dequantized": dequantized,
        "memory": {
            "weights": needs.weights,
            "state_per_sequence": needs.state_per_sequence,
            "workspace_per_sequence": needs.workspace_per_sequence,
            "step": needs.step,
            "snapshots": needs.snapshots,
            "kv_per_token": needs.kv_per_token,
            "kv_dtype": capacity.kv_dtype.lower(),
            "max_batch_size": capacity.batch_size,
            "longest_context": capacity.longest_context,
            "largest_batch": capacity.largest_batch,
        },
    }
    return tuple(lines.items()), figures
