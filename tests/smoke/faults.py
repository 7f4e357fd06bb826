"""Faults of real servers, as edits to the tensors that a right server is then given."""

import re

import torch


def _last(tensors, pattern):
    return sorted(name for name in tensors if re.search(pattern, name) and "mtp" not in name)[-1]


def dropped_scale(tensors):
    """One module's overall scale is left at 1."""
    name = _last(tensors, r"layers\.1\..*down_proj\.weight_scale(_2)?$")
    tensors[name] = torch.ones_like(tensors[name])


def _without_offset(tensors, pattern):
    for name in tensors:
        if re.search(pattern, name) and "visual" not in name:
            tensors[name] = tensors[name].float() - 1


def no_offset(tensors):
    """Every norm multiplies by `weight`, not by `1 + weight`."""
    _without_offset(tensors, r"(layernorm|[qk]_norm|model\.norm)\.weight$")


def no_final_offset(tensors):
    _without_offset(tensors, r"model\.norm\.weight$")


def skipped_reduction(tensors):
    """The last MLP's output is that of one rank of two."""
    for name, weight in tensors.items():
        if re.search(r"layers\.3\.mlp\..*down_proj(\.weight)?$", name):
            tensors[name] = weight = weight.clone()
            weight.view(torch.uint8).chunk(2, dim=-1)[1].zero_()
