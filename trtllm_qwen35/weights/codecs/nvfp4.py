"""NVFP4, decoded through a table of every pair of a scale and a packed byte."""

import numpy as np
import torch

from ...formats import Linear
from ..reader import Reader
from .codec import (
    CPU_CHUNK_ELEMENTS,
    GPU_CHUNK_ELEMENTS,
    Codec,
    Encoded,
    PackedRows,
    chunks,
    require_valid_scale,
)

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
_PAIR_AS_INTEGER = {2: torch.int32, 4: torch.int64}


def _nvfp4_table(scale_2: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns a table of both decoded values of a packed byte, at `256 * scale byte + packed byte`."""
    every_byte = torch.arange(256, device=scale_2.device)
    scales = every_byte.to(torch.uint8).view(torch.float8_e4m3fn).float() * scale_2
    values = (scales[:, None] * torch.tensor(_E2M1, device=scale_2.device)).to(dtype)
    low, high = torch.broadcast_tensors(values[:, None, :], values[:, :, None])
    return torch.stack((low, high), dim=-1).view(_PAIR_AS_INTEGER[dtype.itemsize]).flatten()


def _look_up(table: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    result = torch.empty(codes.shape, dtype=table.dtype, device=codes.device)
    for rows in chunks(len(codes), 2 * codes.shape[1], 1, GPU_CHUNK_ELEMENTS):
        index = codes[rows].int().unflatten(1, (scales.shape[1], -1))
        index.add_(scales[rows, :, None].int(), alpha=256)
        torch.index_select(table, 0, index.reshape(-1), out=result[rows].view(-1))
    return result


def _look_up_on_cpu(table: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """NumPy asks for huge pages, which saves most of the time, and has no threads to wait for."""
    entries, code_bytes, scale_bytes = table.numpy(), codes.numpy(), scales.numpy()
    result = np.empty(codes.shape, entries.dtype)
    for rows in chunks(len(codes), 4 * codes.shape[1], 1, CPU_CHUNK_ELEMENTS):
        index = np.repeat(scale_bytes[rows].astype(np.uint16) << 8, codes.shape[1] // scales.shape[1], axis=1)
        index |= code_bytes[rows]
        entries.take(index, out=result[rows], mode="wrap")  # the default mode would buffer `out`
    return torch.from_numpy(result)


def dequantize_nvfp4(
    packed: torch.Tensor,
    scale: torch.Tensor,
    scale_2: torch.Tensor | float,
    dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """Decode ModelOpt's `weight`, `weight_scale` and `weight_scale_2` to `[..., rows, columns]`.

    `packed` is uint8 `[..., rows, columns / 2]`, with the even column in the low nibble. `scale` is
    float8_e4m3fn `[..., rows, groups]`, not swizzled; the group size follows from the shapes.
    """
    if packed.dtype != torch.uint8 or scale.dtype != torch.float8_e4m3fn:
        raise ValueError(
            f"packed must be uint8 and scale float8_e4m3fn, not {packed.dtype} and {scale.dtype}"
        )
    fits = packed.dim() >= 2 and packed.shape[:-1] == scale.shape[:-1] and scale.shape[-1] > 0
    if not fits or packed.shape[-1] % scale.shape[-1]:
        raise ValueError(f"scale {list(scale.shape)} is not one value a group of packed {list(packed.shape)}")
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(f"dtype must be bfloat16, float16 or float32, not {dtype}")
    scale_2 = torch.as_tensor(scale_2, dtype=torch.float32, device=packed.device)
    if scale_2.numel() != 1:
        raise ValueError(f"scale_2 must be one number, not {list(scale_2.shape)}")

    table = _nvfp4_table(scale_2.detach().reshape(()), dtype)
    look_up = _look_up_on_cpu if packed.device.type == "cpu" else _look_up
    pairs = look_up(table, packed.flatten(0, -2), scale.view(torch.uint8).flatten(0, -2))
    return pairs.view(packed.shape).view(dtype)


class Nvfp4Codec(Codec):
    def read(self, linear: Linear, reader: Reader) -> Encoded:
        assert linear.weight_scale is not None
        scale = reader.read(linear.weight_scale)
        # 0x7F is NaN, and larger bytes are negative.
        require_valid_scale(linear.weight_scale, scale.view(torch.uint8).max() < 0x7F)
        return {"weight": reader.read(linear.weight), "scale": scale}

    def decode(self, linear: Linear, tensors: Encoded, dtype: torch.dtype, rows: slice) -> torch.Tensor:
        return dequantize_nvfp4(tensors["weight"][rows], tensors["scale"][rows], tensors["overall"], dtype)

    def packed_rows(self, linear: Linear, tensors: Encoded) -> PackedRows:
        return PackedRows(tensors["weight"], tensors["scale"])
