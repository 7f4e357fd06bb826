"""The linears and experts that are unquantized, or that the plan gives to the host's kernels.

They call the host's quantized ops themselves. Its own transforms take one format for the whole model,
choose modules by name patterns, and load scales only from the shard that has their weight.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....formats import FP8_TENSOR, NVFP4, PLAIN, Format, nvfp4
from ....planning.modules import ModuleSpec
from ....planning.plan import Plan
from ....weights.operands import Operands, expert_operands, linear_operands
from ....weights.reader import Reader
from . import ops

_RANGES = {FP8_TENSOR: 448.0, NVFP4: nvfp4.RANGE}
_TENSOR_SCALES = {FP8_TENSOR: "weight_scale", NVFP4: "weight_scale_2"}


def unfilled(*shape: int, dtype: torch.dtype = torch.float32) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


def _weight(stored: Format, dtype: torch.dtype, *shape: int) -> nn.Parameter:
    if stored is NVFP4:
        return unfilled(*shape[:-1], shape[-1] // 2, dtype=torch.uint8)
    return unfilled(*shape, dtype=dtype if stored is PLAIN else torch.float8_e4m3fn)


def _swizzled(scales: Tensor) -> Tensor:
    """Returns group scales in the kernels' layout: flat, in padded tiles of 128 rows and 4 groups."""
    return torch.ops.trtllm.block_scale_interleave(scales.view(torch.uint8).contiguous())


def _op_scales(stored: Format, inputs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Converts ModelOpt's input and weight scales to the two that the op takes.

    The NVFP4 op multiplies its inputs by the first and its outputs by the second.
    """
    return (1 / inputs, inputs * weights) if stored is NVFP4 else (inputs, weights)


class HostLinear(nn.Module):
    def __init__(self, module: ModuleSpec, dtype: torch.dtype) -> None:
        super().__init__()
        self.format, self.calibrated = module.runs_as, module.input_scale is not None
        rows, columns = module.shapes[0]
        self.weight = _weight(module.runs_as, dtype, rows, columns)
        if module.runs_as is not PLAIN:
            self.tensor_scale = unfilled()
        if self.calibrated:
            self.input_scale = unfilled()
        if module.runs_as is NVFP4:
            tiles = -(-rows // 128) * -(-columns // (4 * nvfp4.GROUP))
            self.group_scales = unfilled(512 * tiles, dtype=torch.uint8)

    def _scales(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.calibrated:
            return self.input_scale, self.tensor_scale
        largest = x.abs().amax().float().clamp_min(1e-12)
        return _op_scales(self.format, largest / _RANGES[self.format], self.tensor_scale)

    def forward(self, x: Tensor) -> Tensor:
        if self.format is PLAIN:
            return F.linear(x, self.weight)
        host, (before, after) = torch.ops.auto_deploy, self._scales(x)
        if self.format is FP8_TENSOR:
            return host.torch_quant_fp8_linear(x, self.weight, None, before, after)
        return host.torch_quant_nvfp4_linear(
            x.contiguous(), self.weight, None, before, self.group_scales, after
        )


def linear_tensors(plan: Plan, module: ModuleSpec, reader: Reader, device: torch.device) -> Operands:
    (stored,) = linear_operands(plan, module, reader, getattr(torch, plan.dtype))
    tensors = {"weight": stored["weight"]}
    if module.runs_as is NVFP4:
        tensors["group_scales"] = _swizzled(stored["weight_scale"].to(device))
    if module.runs_as is not PLAIN:
        tensors["tensor_scale"] = stored[_TENSOR_SCALES[module.runs_as]]
    if "input_scale" in stored:
        scales = _op_scales(module.runs_as, stored["input_scale"], tensors["tensor_scale"])
        tensors["input_scale"], tensors["tensor_scale"] = scales
    return tensors


def _expert_scales(module: ModuleSpec) -> Iterator[nn.Parameter]:
    """Yields the experts' unfilled scale parameters, in the order in which the fused kernel takes them."""
    (width, hidden), count = module.shapes[0], module.copies
    if module.runs_as is FP8_TENSOR:
        yield from (unfilled(count), unfilled(), unfilled(count), unfilled())
    elif module.runs_as is NVFP4:
        for rows, columns in ((2 * width, hidden), (hidden, width)):
            groups = unfilled(count, rows, columns // (4 * nvfp4.GROUP), dtype=torch.int32)
            yield from (unfilled(), groups, unfilled(count))


class HostExperts(nn.Module):
    def __init__(self, module: ModuleSpec, dtype: torch.dtype) -> None:
        super().__init__()
        width, hidden = module.shapes[0]
        self.up_gate = _weight(module.runs_as, dtype, module.copies, 2 * width, hidden)
        self.down = _weight(module.runs_as, dtype, module.copies, hidden, width)
        self.scales = nn.ParameterList(_expert_scales(module))

    def forward(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return ops.experts(x, top_k_index, top_k_weights, self.up_gate, self.down, list(self.scales))


def _stacked(gemms: list[list[Operands]], name: str, device: torch.device) -> Tensor:
    """Stacks the experts' tensors `name`, with each expert's parts joined by rows.

    The parts are copied straight into the result, one at a time, with no intermediate stack.
    """
    first = gemms[0][0][name]
    shape = (len(gemms), len(gemms[0]), *first.shape)
    result = torch.empty(shape, dtype=first.dtype, device=device)
    for expert, parts in zip(result, gemms, strict=True):
        for place, part in zip(expert, parts, strict=True):
            place.copy_(part[name])
    return result.flatten(1, 2)


def expert_tensors(plan: Plan, module: ModuleSpec, reader: Reader, device: torch.device) -> Operands:
    stored = list(expert_operands(module, reader, getattr(torch, plan.dtype)))
    gemms = {"up_gate": [[up, gate] for gate, up, _ in stored], "down": [[down] for *_, down in stored]}
    tensors = {name: _stacked(gemm, "weight", device) for name, gemm in gemms.items()}
    if module.runs_as is PLAIN:
        return tensors
    # The kernel quantizes a GEMM's inputs once for all experts, so the widest range serves.
    name = _TENSOR_SCALES[module.runs_as]
    inputs = [torch.stack([parts[0]["input_scale"] for parts in p]).max() for p in gemms.values()]
    outputs = [
        scale * torch.stack([parts[0][name] for parts in gemm])
        for scale, gemm in zip(inputs, gemms.values(), strict=True)
    ]
    scales = [outputs[0], 1 / inputs[1], outputs[1], inputs[0]]
    if module.runs_as is NVFP4:
        scales = []
        for gemm, before, after in zip(gemms.values(), inputs, outputs, strict=True):
            groups = _stacked(gemm, "weight_scale", device)
            scales += [1 / before, _swizzled(groups).view(groups.shape).view(torch.int32), after]
    return tensors | {f"scales.{index}": scale for index, scale in enumerate(scales)}
