"""Whether this host and GPU can run the model and its formats."""

import codecs
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ....changes import CLASSIC_RELEASE, ON_LLAMA_CPP, ON_PYTORCH, set_option
from ....checkpoint import metadata
from ....checkpoint.chat_template import TEMPLATE_FILE
from ....checkpoint.files import wrong_encoding
from ....checkpoint.names import pattern_of
from ....checks.weights import listed
from ....findings import Finding, error, first_few, warning
from ....formats import FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR, NVFP4
from ....hosts.gpus import FP8_SM, NVFP4_SM, OLDEST_SM
from ....hosts.options.values import Backend
from ....planning.choice import Provider
from ....planning.kernel import choose_kernel
from ....planning.modules import ParallelStyle, group_modules
from ....planning.plan import Plan
from ....planning.target import Switches, Target
from ..kernels import OUR_KERNELS, is_weight_only_nvfp4
from ..traits import runs_own_model

_NEEDS = {
    NVFP4: (NVFP4_SM, "NVFP4 needs a Blackwell GPU"),
    **dict.fromkeys((FP8_TENSOR, FP8_CHANNEL, FP8_BLOCK), (FP8_SM, "FP8 needs Ada or later")),
}


def generation(plan: Plan) -> Iterator[Finding]:
    gpu = plan.target.gpu
    if gpu is None:
        return
    if gpu.sm < OLDEST_SM:
        message = f"TensorRT-LLM needs Ampere (SM80) or later, and {gpu.name} is SM{gpu.sm}"
        yield error("gpu-unsupported", message, ON_LLAMA_CPP)


def formats(plan: Plan, *, ours: bool = True) -> Iterator[Finding]:
    """Reports formats that the host's kernels can't run on this GPU. Our model can run them with Humming."""
    gpu = plan.target.gpu
    if gpu is None or gpu.sm < OLDEST_SM:
        return
    modules = [m for m in plan.modules if m.dequantized and m.style is not ParallelStyle.REPLICATED]
    stored = {module.stored for module in (modules if ours else plan.modules)}
    if runs_own_model(plan.target):  # The native engine has a check of its own for this.
        stored.discard(NVFP4)
    fix = "serve an FP8 export" if gpu.sm >= FP8_SM else "serve the BF16 model"
    for oldest, need in dict.fromkeys(need for kind, need in _NEEDS.items() if kind in stored):
        if gpu.sm >= oldest:
            continue
        fact = f"{need}, and {gpu.name} is SM{gpu.sm}"
        if runs_own_model(plan.target):
            yield error("format-needs-gpu", fact, CLASSIC_RELEASE, forceable=True)
        else:
            yield warning("format-needs-gpu", f"{fact}: those weights are dequantized", fix)


def _unquantized_at(plan: Plan, tp_size: int) -> set[str]:
    """Returns the modules that kernel limits would dequantize on any GPU, apart from the tiny in_proj_ba."""
    options = replace(plan.target.options, tp_size=tp_size, ep_size=min(plan.target.options.ep_size, tp_size))
    switches = Switches(w4a4=True, humming=plan.target.switches.humming and not runs_own_model(plan.target))
    target = Target(plan.target.backend, None, options, switches)
    modules = group_modules(plan.checkpoint, options, fuses=plan.engine.fuses_projections)
    modules = (choose_kernel(OUR_KERNELS, plan.checkpoint, module, target) for module in modules)
    tiny = plan.checkpoint.config.linear_num_value_heads
    large = (module for module in modules if module.parts[0].rows != tiny)
    return {pattern_of(module.name) for module in large if module.dequantized}


def blocks(plan: Plan) -> Iterator[Finding]:
    tp_size, heads = plan.target.options.tp_size, plan.checkpoint.config.linear_num_key_heads
    if tp_size == 1 or (heads % tp_size and not plan.target.options.attention_dp):
        return
    alone = _unquantized_at(plan, 1)
    if cut := sorted(_unquantized_at(plan, tp_size) - alone):
        working = [n for n in range(1, tp_size) if heads % n == 0 and _unquantized_at(plan, n) <= alone]
        message = f"tensor_parallel_size {tp_size} cuts through the quantization blocks of {first_few(cut)}"
        fix = [set_option("moe_expert_parallel_size", tp_size)] if cut == ["mlp.experts"] else []
        fix += [set_option("tensor_parallel_size", count) for count in reversed(working)]
        if runs_own_model(plan.target):
            yield error("parallel-blocks", message, fix, forceable=True)
        else:
            yield warning("parallel-blocks", f"{message}, which are therefore dequantized", fix)


def four_bit_activations(plan: Plan) -> Iterator[Finding]:
    packed = plan.modules_of(Provider.HOST)
    if modules := [module for module in packed if is_weight_only_nvfp4(plan.checkpoint, module.parts[0])]:
        dynamic = sum(not all(part.input_scale for part in module.parts) for module in modules)
        message = (
            f"weight-only NVFP4 runs with 4-bit activations, which costs some accuracy: {listed(modules)}; "
            f"{len(modules) - dynamic} modules have activation scales, and {dynamic} compute them at run time"
        )
        yield warning("w4a4", message, "unset TRTLLM_QWEN35_W4A4 to keep their activations at 16 bits")


def supported(plan: Plan) -> Iterator[Finding]:
    host = plan.target.host
    if not host.qwen3_next:
        message = f"{host} lacks the Qwen3-Next layers that Qwen3.5 runs on"
        yield error("host-unsupported", message, CLASSIC_RELEASE)
    if plan.target.backend is Backend.AUTODEPLOY and not host.autodeploy:
        yield error("autodeploy-missing", "this TensorRT-LLM has no AutoDeploy", ON_PYTORCH)


def byte_order_marks(plan: Plan) -> Iterator[Finding]:
    """We skip the mark that some editors write. Transformers and the host fail on it."""
    names = ["config.json", "tokenizer.json", "tokenizer_config.json"]
    if runs_own_model(plan.target):
        names += [metadata.FILE, TEMPLATE_FILE]
    for file in filter(Path.is_file, map(plan.checkpoint.folder.joinpath, names)):
        with file.open("rb") as stream:
            if stream.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                harm = "would put into each prompt" if file.name == TEMPLATE_FILE else "can't read"
                yield wrong_encoding(file, f"starts with a byte-order mark, which TensorRT-LLM {harm}")
