"""One GEMM on one GPU. This is the only module that imports Humming, and only once it is needed."""

import functools
import json
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ...formats import FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR, INT4, INT8, NVFP4
from ...planning.humming import TILE_COLUMNS, TILE_ROWS, GemmSpec
from ...planning.kernel import round_up
from ...weights.packed import PackedWeight

Tensors = dict[str, Tensor]
_CODE_TYPES = {
    NVFP4: "float4e2m1",
    FP8_TENSOR: "float8e4m3",
    FP8_CHANNEL: "float8e4m3",
    FP8_BLOCK: "float8e4m3",
    INT4: "uint4",
    INT8: "uint8",
}
_ROW_MULTIPLE = 8  # outputs are written 16 bytes at a time


def tensor_names(gemm_spec: GemmSpec) -> list[str]:
    """Returns the names of the arguments of Humming's kernel that a layer owns."""
    names = ["weight", "weight_scale", "locks"]
    if gemm_spec.format is not FP8_TENSOR:
        names.append("weight_scale_2")
    if gemm_spec.zero_points:
        names.append("zero_point")
    return names


def _pad_rows(tensor: Tensor) -> Tensor:
    missing = -len(tensor) % _ROW_MULTIPLE
    return functional.pad(tensor, (0, 0, 0, missing)) if missing else tensor


def _zero_point_words(zeros: Tensor, bits: int) -> Tensor:
    """Packs zero points into int32 words, `[words, groups]`, with the first row in the lowest bits."""
    by_group = zeros.T
    if bits == 4:
        by_group = by_group[:, 0::2] | by_group[:, 1::2] << 4
    return by_group.contiguous().flatten().view(torch.int32).view(len(by_group), -1).T


def _source_tensors(gemm_spec: GemmSpec, weight: PackedWeight, dtype: torch.dtype) -> Tensors:
    """Returns a weight's tensors with the names and shapes of Humming's own schema."""
    codes, scales, zeros = (tensor if tensor is None else _pad_rows(tensor) for tensor in weight.rows)
    assert codes is not None
    if codes.storage_offset() % 4 or not codes.is_contiguous():
        codes = codes.clone(memory_format=torch.contiguous_format)
    tensors, overall = {"weight": codes.view(torch.int32)}, torch.tensor([weight.scale], dtype=torch.float32)
    if scales is None:
        return tensors | {"weight_scale": overall}
    if gemm_spec.format is not NVFP4:
        # The kernel takes these in the model's dtype. Dividing by a power of two is exact, and keeps
        # small scales from float16's subnormal range.
        power = 2.0 ** int(torch.frexp(scales.abs().max()).exponent)
        scales, overall = (scales / power).to(dtype), overall * power
    if zeros is not None:
        tensors["zero_point"] = _zero_point_words(zeros, gemm_spec.format.bits)
    return tensors | {"weight_scale": scales, "weight_scale_2": overall}


class Gemm:
    def __init__(self, gemm_spec: GemmSpec, dtype: torch.dtype, device: torch.device) -> None:
        from humming.schema import HummingWeightSchema
        from humming.transform import prepare_layer_config

        self.gemm_spec, self.dtype, self.device = gemm_spec, dtype, device
        one_scale = gemm_spec.format is FP8_TENSOR
        schema = HummingWeightSchema(
            b_dtype=_CODE_TYPES[gemm_spec.format],
            bs_dtype="float8e4m3" if gemm_spec.format is NVFP4 else None,
            weight_scale_group_size=gemm_spec.group,
            weight_scale_type="tensor" if one_scale else None,
            weight_scale_2_type=None if one_scale else "tensor",
            has_zero_point=gemm_spec.zero_points,
        )
        self.config = prepare_layer_config(
            shape_n=round_up(gemm_spec.rows, _ROW_MULTIPLE),
            shape_k=gemm_spec.columns,
            weight_schema=schema,
            num_experts=gemm_spec.experts or None,
            pad_n_to_multiple=TILE_ROWS,
            pad_k_to_multiple=TILE_COLUMNS,
            torch_dtype=dtype,
            device=device,
        )
        self.gemm_type = "grouped_contiguous" if gemm_spec.experts else "dense"
        self.layer_config = self.config.to_str()
        self.compute_config = json.dumps({"gemm_type": self.gemm_type})

    def prepare(self, weights: Sequence[PackedWeight]) -> Tensors:
        """Returns a dense GEMM's one weight, or a run of experts, in the kernel's layout on the device."""
        from humming.transform import check_and_pad_tensors, transform_humming_tensors

        sources = [_source_tensors(self.gemm_spec, weight, self.dtype) for weight in weights]
        tensors, config = sources[0], self.config
        if self.gemm_spec.experts:
            tensors = {name: torch.stack([source[name] for source in sources]) for name in tensors}
            tensors = {name: t.flatten() if t.dim() == 2 else t for name, t in tensors.items()}
            config = gemm_for(replace(self.gemm_spec, experts=len(weights)), self.dtype, self.device).config
        # They are padded on the CPU, so that the device holds one copy. That copy is ours to overwrite.
        padded = check_and_pad_tensors(config, tensors)
        copies = {name: t.new_empty(t.shape, device=self.device).copy_(t) for name, t in padded.items()}
        return transform_humming_tensors(config, copies, already_padded=True, allow_inplace=True)

    def new_locks(self) -> Tensor:
        """Allocates stream-K locks. Each layer needs its own, as the host runs some layers on two streams."""
        from humming.ops import get_stream_k_locks_numel

        return torch.zeros(get_stream_k_locks_numel(self.device), dtype=torch.int32, device=self.device)

    def batch_ranges(self) -> list[int]:
        """Returns the smallest M of each range of batch sizes that has a kernel of its own."""
        from humming.tune import get_heuristics_config

        ranges = get_heuristics_config(self.config, gemm_type=self.gemm_type, device=self.device)
        return [after + 1 for after, _, _ in ranges]

    def __call__(
        self, inputs: Tensor, tensors: Tensors, offsets: Tensor | None = None, tuning_m: int = 0
    ) -> Tensor:
        """The first call compiles the kernels of every batch range, or finds them in Humming's cache.

        `offsets` has the row at which each expert's inputs start, and then where the last one's end.
        `tuning_m` picks the kernel of that many rows, in place of the inputs' own number.
        """
        from humming.ops import humming_gemm

        outputs = humming_gemm(
            layer_config=self.layer_config,
            compute_config=self.compute_config,
            inputs=inputs.contiguous(),
            expert_layout=offsets,
            valid_shape_m=tuning_m,
            **tensors,
        )
        return outputs[:, : self.gemm_spec.rows].contiguous()


@functools.cache
def gemm_for(gemm_spec: GemmSpec, dtype: torch.dtype, device: torch.device) -> Gemm:
    return Gemm(gemm_spec, dtype, device)
