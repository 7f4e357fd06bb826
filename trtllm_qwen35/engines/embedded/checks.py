"""Checks the embedded engine on a GPU, above all on one that is too old for TensorRT-LLM."""

import functools
import re
import subprocess
import sys
from collections.abc import Iterator

from ...changes import ON_LLAMA_CPP, set_option
from ...findings import Finding, error, note, size, warning
from ...hosts.gpus import OLDEST_SM, Gpu
from ...planning.choice import Provider
from ...planning.footprint import text_model_bytes
from ...planning.plan import Plan

_ASK_TORCH = "import torch; print(getattr(torch._C, '_cuda_getArchFlags', str)() or '')"


@functools.cache
def torch_architectures() -> str | None:
    """Returns torch's CUDA targets, as in `sm_75 compute_120`: empty without CUDA, and None if unknown.

    Unlike `torch.cuda.get_arch_list`, this answers without a GPU. Planning never imports torch.
    """
    if torch := sys.modules.get("torch"):
        return getattr(torch._C, "_cuda_getArchFlags", str)() or ""
    try:
        command = [sys.executable, "-c", f"import sys; del sys.path[0]; {_ASK_TORCH}"]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def _torch_build(gpu: Gpu) -> Iterator[Finding]:
    built = torch_architectures()
    if built is None:
        return
    # Machine code runs within its generation, and PTX on every later GPU too.
    for kind, number in re.findall(r"(sm|compute)_(\d+)", built):
        if int(number) <= gpu.sm and (kind == "compute" or int(number) // 10 == gpu.sm // 10):
            return
    has = f"was built for {built}" if built else "was built without CUDA"
    fix = f"install a torch that has sm_{gpu.sm}, such as a build for CUDA 12.6"
    message = f"the installed torch {has}, and can't run on {gpu.name} (SM{gpu.sm})"
    yield warning("torch-lacks-gpu", message, fix)


def memory(plan: Plan) -> Iterator[Finding]:
    gpu, count = plan.target.gpu, plan.target.options.tp_size
    if gpu is None:
        return
    weights, room = sum(text_model_bytes(plan).values()), gpu.memory_bytes * count
    cards = f"{count} x {gpu.name}" if count > 1 else gpu.name
    if weights > room:
        message = f"the weights take {size(weights)}, and there are {size(room)} on {cards}"
        fix = [ON_LLAMA_CPP, set_option("tensor_parallel_size", -(-weights // gpu.memory_bytes))]
        yield error("weights-too-large", message, fix, forceable=True)
    elif plan.modules_of(Provider.DECODED):
        message = (
            f"the weights stay packed, in {size(weights)}, because decoded they would not fit on {cards}"
        )
        yield note("weights-packed", f"{message}; each step decodes them again, which is slow")


def old_gpu(plan: Plan) -> Iterator[Finding]:
    gpu = plan.target.gpu
    if gpu is None or gpu.sm >= OLDEST_SM:
        return
    operations = "plain PyTorch operations"
    if plan.modules_of(Provider.HUMMING):
        operations = f"Humming's kernels for the weights and {operations} for the rest"
    message = (
        f"TensorRT-LLM does not run on {gpu.name} (SM{gpu.sm}); the embedded engine does, in float16 "
        f"with {operations}, which is correct but slow"
    )
    yield warning("slow-fallback", message, ON_LLAMA_CPP)
    yield from _torch_build(gpu)
