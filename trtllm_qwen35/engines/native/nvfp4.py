"""Which GPUs a native host runs NVFP4 on, and how. Read from its source and pull requests, never run."""

from typing import NamedTuple

from ...changes import Change, set_option
from ...checkpoint.layout import LM_HEAD
from ...formats import NVFP4, nvfp4
from ...hosts.capabilities import SINCE
from ...hosts.gpus import FP8_SM, NVFP4_SM
from ...hosts.releases import Since
from ...planning.modules import ModuleSpec
from ...planning.plan import Plan
from .labelling import best_labelling

_PROMOTING_SMS = (100, 103)


class Gap(NamedTuple):
    """A kernel that the host lacks, or may lack."""

    text: str
    certain: bool
    since: Since | None = None
    """The releases that have it, if any does."""


def _is_weight_only(plan: Plan, module: ModuleSpec) -> bool:
    return plan.checkpoint.label_of(module.parts[0]) == nvfp4.WEIGHT_ONLY_LABEL


def _gap(has: bool | None, since: Since, kernel: str) -> Gap | None:
    if has is None:
        return Gap(f"the host may have no kernel for {kernel} ({since.doubt})", False, since)
    return None if has else Gap(f"the host has no kernel for {kernel}", True, since)


def missing_kernel(plan: Plan, module: ModuleSpec) -> Gap | None:
    """Returns the kernel that the host lacks, or may lack, for a module that stays NVFP4."""
    host, gpu = plan.target.host, plan.target.gpu
    if gpu is None or gpu.sm in _PROMOTING_SMS:
        return None
    weight_only = _is_weight_only(plan, module)
    kernel = f"{'weight-only NVFP4' if weight_only else 'NVFP4'} on SM{gpu.sm}"
    if gpu.sm < FP8_SM:
        return Gap(f"the host has no kernel for {kernel}", True)
    if weight_only and not host.weight_only_nvfp4:
        return _gap(host.weight_only_nvfp4, SINCE["weight_only_nvfp4"], kernel)
    if gpu.sm >= NVFP4_SM:
        return None
    if gpu.sm == FP8_SM:
        return _gap(host.marlin_on_ada, SINCE["marlin_on_ada"], kernel)
    return _gap(host.marlin_on_hopper, SINCE["marlin_on_hopper"], kernel)


def marlin_settings(plan: Plan) -> list[Change]:
    """The options that select Marlin, where it is needed and not known to be the default."""
    target = plan.target
    if target.gpu is None or not FP8_SM <= target.gpu.sm < NVFP4_SM:
        return []
    if plan.checkpoint.config.num_experts and target.host.marlin_for_moe:
        return []
    modules = [module for module in plan.modules if module.runs_as is NVFP4]
    lines = []
    if target.options.moe_backend != "MARLIN" and any(module.is_experts for module in modules):
        lines.append(set_option("moe_config.backend", "MARLIN"))
    # A weight-only linear picks its own kernel.
    linears = (module for module in modules if not module.is_experts and not _is_weight_only(plan, module))
    if not target.options.marlin_linears and any(linears):
        lines.append(set_option("nvfp4_gemm_config.allowed_backends", "[marlin]"))
    return lines


def promoted_modules(plan: Plan) -> list[ModuleSpec]:
    """The weight-only modules of a mixed-precision checkpoint that the host relabels, and runs as W4A4."""
    gpu, dense = plan.target.gpu, not plan.checkpoint.config.num_experts
    if gpu is None or gpu.sm not in _PROMOTING_SMS:
        return []
    if not best_labelling(plan.checkpoint, plan.target.host.release).mixed:
        return []
    return [
        module
        for module in plan.modules
        if module.runs_as is NVFP4
        and _is_weight_only(plan, module)
        and (module.is_experts or module.name == LM_HEAD or (dense and ".mlp." in module.name))
    ]
