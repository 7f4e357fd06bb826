"""Row orders. Qwen3.5 is Qwen3-Next with its linear-attention inputs stored apart.

These functions move whole rows, so they serve weights, packed weights and row or block scales alike.
"""

from collections.abc import Sequence

import numpy as np
import torch

from ..checkpoint.config import TextConfig


def interleave(tensors: Sequence[torch.Tensor], groups: int) -> torch.Tensor:
    """Cut each tensor into `groups` runs of rows: run 0 of every tensor, then run 1, and so on."""
    runs = [tensor.unflatten(0, (groups, -1)) for tensor in tensors]
    if runs[0].device.type != "cpu":
        return torch.cat(runs, dim=1).flatten(0, 1)
    # NumPy asks for huge pages. Faulting in torch's small ones would take longer than the copy.
    memory = torch.from_numpy(np.empty(sum(run.nbytes for run in runs), np.uint8)).view(runs[0].dtype)
    return torch.cat(runs, dim=1, out=memory.view(groups, -1, *runs[0].shape[2:])).flatten(0, 1)


def _split_qkv(config: TextConfig, qkv: torch.Tensor) -> tuple[torch.Tensor, ...]:
    key_rows = len(qkv) * config.key_dim // config.conv_dim
    return qkv[:key_rows], qkv[key_rows : 2 * key_rows], qkv[2 * key_rows :]


def pack_qkvz(config: TextConfig, qkv: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
    return interleave((*_split_qkv(config, qkv), z), config.linear_num_key_heads)


def pack_ba(config: TextConfig, b: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
    return interleave((b, a), config.linear_num_key_heads)


def convolution_by_rank(config: TextConfig, weight: torch.Tensor, ranks: int) -> torch.Tensor:
    """Returns the weight as `[channels, width]`, with each rank's own q, k and v in one run of rows."""
    weight = weight.squeeze(1)
    return weight if ranks == 1 else interleave(_split_qkv(config, weight), ranks)


def repeat_heads(tensor: torch.Tensor, heads: int, ranks: int) -> torch.Tensor:
    """With more ranks than KV heads, give each rank its own copy of one."""
    if ranks <= heads:
        return tensor
    return interleave([tensor] * (ranks // heads), heads)
