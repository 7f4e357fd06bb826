"""Whether a native host has kernels for a checkpoint's NVFP4 on this GPU, and what they compute."""

from collections.abc import Iterator

from ....changes import CLASSIC_RELEASE, remove_option, together, use_release
from ....checkpoint.names import patterns_of
from ....findings import Finding, error, first_few, warning
from ....formats import NVFP4
from ....hosts.capabilities import SINCE
from ....hosts.gpus import OLDEST_SM
from ....planning.plan import Plan
from ...trtllm.checks.kv_cache import keeping_fp8
from ...trtllm.kv_cache import why_no_fp8
from ..nvfp4 import marlin_settings, missing_kernel, promoted_modules
from .acceptance import converting


def nvfp4(plan: Plan) -> Iterator[Finding]:
    gpu = plan.target.gpu
    if gpu is None or gpu.sm < OLDEST_SM:
        return
    found = (missing_kernel(plan, spec) for spec in plan.modules if spec.runs_as is NVFP4)
    gaps = list(dict.fromkeys(filter(None, found)))
    for gap in gaps:
        fix = [use_release(gap.since)] if gap.since else []
        fix += [CLASSIC_RELEASE, converting(plan, "dequantize those weights: ")]
        message = f"on {gpu.name}, {gap.text}"
        if gap.certain:
            yield error("format-needs-gpu", message, fix, forceable=True)
        else:
            yield warning("format-needs-gpu", message, fix)
    if not any(gap.certain for gap in gaps) and (settings := marlin_settings(plan)):
        message = f"on {gpu.name}, NVFP4 runs only on Marlin, which the host is not known to choose here"
        if plan.checkpoint.config.num_experts and plan.target.host.marlin_for_moe is None:
            message += f" ({SINCE['marlin_for_moe'].doubt})"
        yield warning("format-needs-gpu", message, together(*settings))


def four_bit_activations(plan: Plan) -> Iterator[Finding]:
    if specs := promoted_modules(plan):
        modules = first_few(patterns_of(spec.name for spec in specs))
        message = "on this GPU the host runs weight-only NVFP4 with 4-bit activations"
        fix = "measure the loss with `trtllm-qwen35 smoke --url`; TensorRT-LLM 1.2.1 keeps 16-bit activations"
        yield warning("w4a4", f"{message}, which costs some accuracy: {modules}", fix)


def kv_cache(plan: Plan) -> Iterator[Finding]:
    """The user's own choice of FP8 reaches the host as it is."""
    if plan.fp8_kv_cache and (reason := why_no_fp8(plan)):
        message = f"kv_cache_config.dtype asks for FP8, but {reason}: it would fail, or answer wrongly"
        fix = [remove_option("kv_cache_config.dtype"), *keeping_fp8(plan)]
        yield error("kv-cache-unsupported", message, fix, forceable=True)
