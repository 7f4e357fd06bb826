"""FP8 and NVFP4 as kernels read and write them.

The host picks its path by an activation's dtype, so quantizers must return real FP8 or packed FP4.
The unrounded values ride on the result's storage, which every view shares, for the next kernel to read.
"""

import torch
import torch.nn.functional as F

from .config import settings
from .kernel import FP8, require

FP8_MAX = 448.0
FP4_BLOCK = 16
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def carry(quantized, values):
    quantized.untyped_storage().unrounded = None if settings.round_activations else values
    return quantized


def copy(destination, source):
    """With the unrounded values, if any."""
    destination.copy_(source)
    if hasattr(source.untyped_storage(), "unrounded"):
        carry(destination, source.untyped_storage().unrounded)


def _carried(quantized, shape):
    values = getattr(quantized.untyped_storage(), "unrounded", None)
    return None if values is None else values.view(shape)


def round_fp8(values):
    return values.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def to_fp8(values):
    return carry(round_fp8(values), values)


def from_fp8(data):
    values = _carried(data, data.shape)
    return data.float() if values is None else values


def padded_scale_shape(rows, columns):
    return -(-rows // 128) * 128, -(-columns // 4) * 4


def swizzle(scales):
    """[rows, columns] of bytes to the flat, padded layout of 128 x 4 tiles."""
    rows, columns = padded_scale_shape(*scales.shape)
    padded = F.pad(scales, (0, columns - scales.shape[1], 0, rows - scales.shape[0]))
    return padded.view(rows // 128, 4, 32, columns // 4, 4).transpose(1, 3).flatten()


def unswizzle(flat, rows, columns):
    all_rows, all_columns = padded_scale_shape(rows, columns)
    require(
        flat.numel() == all_rows * all_columns,
        f"block scales must be padded to {all_rows} x {all_columns}, not {flat.numel()} bytes",
    )
    tiles = flat.reshape(all_rows // 128, all_columns // 4, 32, 4, 4)
    return tiles.transpose(1, 3).reshape(all_rows, all_columns)[:rows, :columns]


def to_nvfp4(values, swizzled=True):
    """[rows, K], already multiplied by the global scale, to packed codes and flat block scales."""
    blocks = values.unflatten(-1, (-1, FP4_BLOCK))
    scales = round_fp8(blocks.abs().amax(-1) / 6)
    units = (blocks / scales.float()[..., None]).nan_to_num(0, 0, 0).flatten(-2)
    midpoints = (E2M1[1:] + E2M1[:-1]) / 2
    down, up = (torch.bucketize(units.abs(), midpoints, right=right) for right in (False, True))
    codes = (torch.where(down % 2 == 0, down, up) + 8 * (units < 0)).to(torch.uint8)  # ties to even
    scales = scales.view(torch.uint8)
    packed = codes[:, 0::2] | codes[:, 1::2] << 4
    return carry(packed, values), swizzle(scales) if swizzled else scales.flatten()


def from_nvfp4(packed, scales, swizzled=True):
    """Codes times block scales; the global scale is the caller's."""
    rows, width = packed.shape[0], packed.shape[1] * 2
    if (values := _carried(packed, (rows, width))) is not None:
        return values
    scales = unswizzle(scales, rows, width // FP4_BLOCK) if swizzled else scales.view(rows, -1)
    codes = torch.stack([packed & 15, packed >> 4], -1).view(rows, -1, FP4_BLOCK).long()
    return (torch.cat([E2M1, -E2M1])[codes] * scales.view(FP8).float()[..., None]).flatten(1)


def to_fp8_blocks(values):
    """[rows, K] to FP8 with a scale for every 128 values of a row."""
    padded = F.pad(values, (0, -values.shape[1] % 128)).unflatten(1, (-1, 128))
    scales = padded.abs().amax(-1).clamp_min(1e-10) / FP8_MAX
    return to_fp8(values / spread(scales, values.shape, rows=1)), scales


def spread(scales, shape, rows=128):
    """Give each element the scale of its block of `rows` x 128."""
    expected = (-(-shape[0] // rows), -(-shape[1] // 128))
    require(scales.shape == expected, f"block scales must be {expected}, not {tuple(scales.shape)}")
    return scales.repeat_interleave(rows, 0).repeat_interleave(128, 1)[: shape[0], : shape[1]]
