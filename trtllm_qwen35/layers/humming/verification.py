"""Compiles Humming's kernels before a model is built, and compares each with our exact decoder."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from ...checkpoint.files import first_line
from ...checkpoint.names import patterns_of
from ...checks import check_plan
from ...findings import Finding, Qwen35Error, Severity, first_few, log, stop_on_errors, warning
from ...planning.choice import Provider
from ...planning.humming import SWITCH_OFF, GemmSpec, gemm_specs
from ...planning.modules import ModuleSpec
from ...planning.plan import Plan
from ...planning.planner import plan_on, with_scales
from ...weights.packed import ExpertShard, decoded_expert, decoded_linear
from ...weights.reader import Reader
from .gemm import gemm_for
from .modules import HummingExperts, HummingLinear, load_humming

# Correct kernels' rounding in BF16 reaches about a quarter of the first limit, and a tenth of the second.
OVERALL_LIMIT = 0.02
"""The limit on the error's norm, relative to the outputs' norm."""
SINGLE_LIMIT = 0.125
"""The limit on any one error, relative to its output's size plus the RMS of its row or column."""
_TOKENS = 300  # This is more than any kernel's tile, and is a multiple of none.
_COMPILER = "cuda-toolkit[cccl,cudart,nvcc,nvrtc]>=13,<14"
_SAMPLED_EXPERTS = 4
_REFERENCE_ROWS = 1 << 13


class _Trial(NamedTuple):
    run: Callable[[int], Tensor]
    """Returns the first outputs for a batch size, from the kernel that is tuned for that size."""
    expected: Tensor


def disagreement(outputs: Tensor, expected: Tensor) -> str:
    """Returns how `outputs` differ from the first rows of `expected`, or "" if only by rounding."""
    squares = expected.square()
    usual = torch.maximum(squares.mean(0), squares[: len(outputs)].mean(1, keepdim=True)).sqrt()
    expected = expected[: len(outputs)]
    errors = (outputs.float() - expected).abs()
    if not errors.isfinite().all():
        return "gives values that are not finite"
    if errors.norm() > OVERALL_LIMIT * expected.norm():
        return f"differs from the exact decoder by {errors.norm() / expected.norm():.0%}"
    if wrong := int((errors > SINGLE_LIMIT * (expected.abs() + usual)).sum()):
        return f"differs from the exact decoder in {wrong} of {errors.numel()} outputs"
    return ""


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")


def _linear_trial(plan: Plan, spec: ModuleSpec, reader: Reader, device: torch.device) -> _Trial:
    # The trial uses the module's own scales, without the factors that the plan moved in from other modules.
    spec = with_scales(spec, reader.scalar)
    layer = load_humming(HummingLinear(spec), plan, spec, reader, device)
    x = _random(_TOKENS, spec.matrices[0][1]).to(device, getattr(torch, plan.dtype))
    runs = decoded_linear(plan, spec, reader, 0, torch.bfloat16).split(_REFERENCE_ROWS)
    expected = torch.cat([x.float() @ run.to(device).float().T for run in runs], dim=1)
    return _Trial(lambda batch: layer(x[:batch], batch), expected)


def _experts_trial(plan: Plan, spec: ModuleSpec, reader: Reader, device: torch.device) -> _Trial:
    """Each token goes to one of a few experts, the rank's first and last among them."""
    shard = ExpertShard(tp_size=plan.target.options.expert_tp_size)
    layer = load_humming(HummingExperts(spec, shard), plan, spec, reader, device, shard=shard)
    x = _random(_TOKENS, spec.shapes[0][1]).to(device, getattr(torch, plan.dtype))
    sample = torch.linspace(0, spec.copies - 1, _SAMPLED_EXPERTS, device="cpu").long().tolist()
    chosen = torch.tensor(sample, device=device).repeat(_TOKENS)[:_TOKENS, None]
    expected = torch.empty_like(x, dtype=torch.float32)
    for position, expert in enumerate(sample):
        tokens = slice(position, None, len(sample))
        gate_up, down = (weight.to(device) for weight in decoded_expert(spec, shard, expert, reader))
        gate, up = (x[tokens].float() @ gate_up.T).chunk(2, dim=1)
        expected[tokens] = (functional.silu(gate) * up) @ down.T
    weights = torch.ones(_TOKENS, 1, device=device)
    return _Trial(lambda batch: layer(x[:batch], chosen[:batch], weights[:batch], batch), expected)


@torch.no_grad()
def fault_of(plan: Plan, spec: ModuleSpec, device: torch.device) -> str:
    """Returns what is wrong with the module's kernels on this device, or an empty string if nothing is."""
    make_trial = _experts_trial if spec.is_experts else _linear_trial
    try:
        gemms = [gemm_for(gemm_spec, getattr(torch, plan.dtype), device) for gemm_spec in gemm_specs(spec)]
        trial = make_trial(plan, spec, Reader(), device)
        for batch in sorted({_TOKENS, *(batch for gemm in gemms for batch in gemm.batch_ranges())}):
            if fault := disagreement(trial.run(batch), trial.expected):
                return f"{fault} at a batch of {batch}"
    # These are faults of the checkpoint or the GPU, and no fallback helps.
    except (Qwen35Error, torch.OutOfMemoryError):
        raise
    except Exception as cause:  # Errors from an import, a compiler and a launch share no base class.
        # Humming's own advice names an extra that would replace the host's torch.
        reason = re.sub(r"humming-kernels\[cu\d+\]", _COMPILER, first_line(cause))
        return f"can't be compiled or run: {type(cause).__name__}: {reason}"
    return ""


def _rejections(
    plan: Plan, device_of: Callable[[str], torch.device]
) -> Iterator[tuple[list[ModuleSpec], Finding]]:
    alike: dict[tuple[tuple[GemmSpec, ...], torch.device], list[ModuleSpec]] = defaultdict(list)
    for spec in plan.modules_of(Provider.HUMMING):
        alike[gemm_specs(spec), device_of(spec.name)].append(spec)
    progress = tqdm(alike.items(), desc="Compiling and checking Humming's kernels", unit="shape")
    for (shapes, device), specs in progress:
        if fault := fault_of(plan, specs[0], device):
            modules = first_few(patterns_of(spec.name for spec in specs))
            message = f"Humming's kernel for {shapes[0]} {fault}, so it is not used for {modules}"
            fix = (
                "check that humming-kernels is installed, and for its compiler "
                f"run pip install '{_COMPILER}'; {SWITCH_OFF} skips it"
            )
            yield specs, warning("kernel-rejected", message, fix)


def verified(plan: Plan, device_of: Callable[[str], torch.device]) -> Plan:
    """Returns the plan without the kernels that fail. Raises `Qwen35Error` if their fallback can't fit.

    `device_of` gives a module's device by its name. This runs before any CUDA graph is captured.
    """
    rejections = list(_rejections(plan, device_of)) if plan.modules_of(Provider.HUMMING) else []
    torch.cuda.empty_cache()  # Otherwise the allocator would split the trials' blocks among the weights.
    if not rejections:
        return plan
    names = {spec.name for specs, _ in rejections for spec in specs}
    target = replace(plan.target, rejected=plan.target.rejected | names)
    fallback = plan_on(plan.engine, plan.checkpoint, target)
    causes, known = [finding for _, finding in rejections], check_plan(plan)
    consequences = [finding for finding in check_plan(fallback) if finding not in known]
    try:
        stop_on_errors(consequences, force=plan.target.switches.force)
    except Qwen35Error as refused:
        errors = (replace(cause, severity=Severity.ERROR) for cause in causes)
        raise Qwen35Error(*errors, *refused.findings) from None
    log([*causes, *consequences])
    return fallback
