"""INT4 weights on the host's mixed-precision kernel.

The host's own method for it has no zero points, insists on AWQ's smoothing scales, and does not
divide a fused q, k and v's scales among ranks.
"""

from typing import Any

import torch
from tensorrt_llm._torch.modules.linear import W4A16_AWQ_LinearMethod, load_weight_shard
from tensorrt_llm.quantization.functional import preprocess_weights_for_mixed_gemm


class Int4Method(W4A16_AWQ_LinearMethod):
    def create_weights(self, module: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(module, *args, **kwargs)
        module.weight_zeros = None
        if module.quant_config.has_zero_point:
            scale = module.weight_scale
            module.weight_zeros = torch.nn.Parameter(torch.empty(scale.shape, dtype=scale.dtype), False)

    def apply(self, module: Any, input: torch.Tensor, bias: None, *_: Any, **__: Any) -> torch.Tensor:
        return torch.ops.trtllm.finegrained_mixed_dtype_gemm(
            input=input.to(module.dtype).contiguous(),
            weight=module.weight,
            scales=module.weight_scale,
            group_size=module.quant_config.group_size,
            has_zero_point=module.weight_zeros is not None,
            output_dtype=module.dtype,
            bias=bias,
            zeros=module.weight_zeros,
        )

    def load_weights(self, module: Any, weights: list[dict[str, torch.Tensor]], *_: Any, **__: Any) -> None:
        def by_input(name: str) -> torch.Tensor:
            division = (module.tp_size, module.tp_rank, module.tp_mode)
            return torch.cat([load_weight_shard(part[name], *division) for part in weights]).T.contiguous()

        values = by_input("weight")
        pairs = (values[:, 0::2] & 15) | (values[:, 1::2] << 4)
        module.weight.data.copy_(preprocess_weights_for_mixed_gemm(pairs, torch.quint4x2, torch.float16))
        module.weight_scale.data.copy_(by_input("weight_scale"))
        if module.weight_zeros is not None:
            module.weight_zeros.data.copy_(by_input("weight_zeros"))


def int4_method(_quant_config: Any = None) -> Int4Method:
    return Int4Method()
