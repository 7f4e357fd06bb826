"""Sets up the host's linears as a plan says. The host's own methods and kernels then run them."""

from typing import Any

import torch
from tensorrt_llm.models.modeling_utils import QuantConfig
from tensorrt_llm.quantization.mode import QuantAlgo

from ....formats import FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR, INT4, NVFP4, PLAIN, fp8, nvfp4
from ....planning.modules import ModuleSpec

_ALGORITHMS = {
    FP8_TENSOR: QuantAlgo.FP8,
    FP8_CHANNEL: QuantAlgo.FP8_PER_CHANNEL_PER_TOKEN,
    FP8_BLOCK: QuantAlgo.FP8_BLOCK_SCALES,
    NVFP4: QuantAlgo.NVFP4,
    INT4: QuantAlgo.W4A16_AWQ,
}


def quant_config_for(module: ModuleSpec, overall: Any) -> Any:
    group = nvfp4.GROUP if module.runs_as is NVFP4 else fp8.BLOCK
    int4 = module.runs_as is INT4
    return QuantConfig(
        quant_algo=_ALGORITHMS.get(module.runs_as),
        group_size=module.parts[0].group_size if int4 else group,
        has_zero_point=int4 and any(part.zero_point for part in module.parts),
        kv_cache_quant_algo=overall.kv_cache_quant_algo,
    )


def scales_at_run_time(module: ModuleSpec) -> bool:
    """The host computes a missing activation scale at run time for FP8. For NVFP4 we must do it."""
    return module.runs_as is NVFP4 and module.input_scale is None


def _multiply_outputs(linear: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    return output.mul_(linear.output_factors)


def _scale_activations(linear: Any, inputs: tuple[torch.Tensor, ...]) -> None:
    """Fit NVFP4's range to this batch. It all stays on the device, so CUDA graphs can capture it."""
    largest = torch.linalg.vector_norm(inputs[0], float("inf"), dtype=torch.float32).clamp_min(1e-12)
    linear.input_scale.data.copy_(nvfp4.RANGE / largest)
    linear.alpha.data.copy_(largest * linear.alpha_per_input_maximum)


def configure_linear(linear: Any, module: ModuleSpec, overall: Any) -> None:
    """Gives a linear its quant config and hooks. Call this before the linear creates its weights."""
    if module.runs_as is not PLAIN:
        linear.quant_config = quant_config_for(module, overall)
    if module.runs_as is FP8_BLOCK:
        linear.disable_deep_gemm = True  # DeepGEMM needs scales rounded to powers of two
    if module.runs_as is INT4:
        # It is imported here, so that a host without that kernel still serves the other formats.
        from .int4 import int4_method

        linear.get_quant_method = int4_method
    if module.output_factors:
        linear.register_buffer("output_factors", torch.ones(linear.out_features, dtype=torch.float32))
        linear.register_forward_hook(_multiply_outputs)
    if scales_at_run_time(module) and module.weight_scale:
        linear.alpha_per_input_maximum = module.parts[0].factor(module.weight_scale) / nvfp4.RANGE
        linear.register_forward_pre_hook(_scale_activations)
