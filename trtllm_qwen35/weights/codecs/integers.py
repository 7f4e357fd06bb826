"""What INT4 and INT8 share: a weight is `(value - zero point) * scale`, with both as int8."""

from abc import abstractmethod

import torch

from ...checkpoint.shards import LARGEST_SCALE
from ...findings import refusal
from ...formats import Linear, Quantizer, TensorInfo
from ..reader import Reader
from .codec import CPU_CHUNK_ELEMENTS, Encoded, Float32Codec, PackedRows, chunks, require_valid_scale


def for_each_row(linear: Linear, values: torch.Tensor) -> torch.Tensor:
    """Returns the values as `[rows, groups]`, even if there is only one for the whole weight."""
    return (values if values.dim() == 2 else values.reshape(-1, 1)).expand(linear.rows, -1).contiguous()


def _shuffled_groups(linear: Linear, stored: TensorInfo, reader: Reader) -> torch.Tensor | None:
    groups = reader.read(stored)
    if groups.min() < 0 or groups.max() >= linear.columns // linear.group_size:
        message = f"{stored.name} names groups that have no scale"
        raise refusal("scale-invalid", message, "export the model again", stored.file)
    in_order = torch.arange(linear.columns, device="cpu") // linear.group_size
    return groups if (groups != in_order).any() else None


class IntegerCodec(Float32Codec):
    @abstractmethod
    def values(self, linear: Linear, weight: torch.Tensor, rows: slice) -> torch.Tensor: ...

    @abstractmethod
    def zero_points(self, linear: Linear, stored: torch.Tensor) -> torch.Tensor:
        """Returns the zero points as `[rows, groups]`."""

    def read(self, linear: Linear, reader: Reader) -> Encoded:
        """Reads the tensors, with zero points only if some are not 0, and column groups only if shuffled."""
        assert linear.weight_scale is not None
        scale = reader.read(linear.weight_scale).float()
        # It may be negative: some quantizers use the sign to reach the lowest code on either side.
        require_valid_scale(linear.weight_scale, scale.abs() <= LARGEST_SCALE)
        if linear.quantizer in (Quantizer.AWQ, Quantizer.GPTQ):
            scale = scale.T
        tensors = {"weight": reader.read(linear.weight), "scale": for_each_row(linear, scale)}
        if linear.zero_point:
            zeros = self.zero_points(linear, reader.read(linear.zero_point))
            if zeros.any():
                tensors["zeros"] = zeros.contiguous()
        groups = _shuffled_groups(linear, linear.group_index, reader) if linear.group_index else None
        if groups is not None:
            tensors["groups"] = groups
        return tensors

    def decode_chunk(self, linear: Linear, tensors: Encoded, rows: slice) -> torch.Tensor:
        codes, scale = self.values(linear, tensors["weight"], rows), tensors["scale"][rows]
        zeros = tensors["zeros"][rows].float() if "zeros" in tensors else torch.zeros_like(scale)
        if (groups := tensors.get("groups")) is not None:
            return (codes - zeros[:, groups]).mul_(scale[:, groups])
        return (codes.unflatten(1, (scale.shape[1], -1)) - zeros[..., None]).mul_(scale[..., None]).flatten(1)

    def packed_rows(self, linear: Linear, tensors: Encoded) -> PackedRows:
        assert "groups" not in tensors, "the plan keeps activation order away from packed kernels"
        bits = linear.format.bits
        middle = 1 << bits - 1
        codes = torch.empty(linear.rows, linear.columns * bits // 8, dtype=torch.uint8, device="cpu")
        for rows in chunks(linear.rows, linear.columns, 8, CPU_CHUNK_ELEMENTS):
            offset = self.values(linear, tensors["weight"], rows).view(torch.uint8) + middle
            codes[rows] = offset if bits == 8 else offset[:, 0::2] | offset[:, 1::2] << 4
        zeros = tensors.get("zeros", torch.zeros_like(tensors["scale"], dtype=torch.int8))
        return PackedRows(codes, tensors["scale"], zeros.view(torch.uint8) + middle)
