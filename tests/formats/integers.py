"""Round-to-nearest integer exports of a BF16 checkpoint, in GPTQ's published layout."""

import re

import torch

from tests.fixtures import edited

PROJECTION = re.compile(r"(?!mtp).*layers\.\d+\..*(_proj|in_proj_qkv|in_proj_z)\.weight$")


def _words(codes, bits):
    return (codes.long().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1).int()


def as_gptq(weight, bits=4, group=32, symmetric=True):
    """The stored tensors, and the weight that they stand for."""
    groups, top = weight.float().unflatten(1, (-1, group)), 2**bits - 1
    high = (groups.abs() if symmetric else groups).amax(-1, keepdim=True)
    low = -high if symmetric else groups.amin(-1, keepdim=True)
    scales = ((high - low) / top).half().float()
    zeros = torch.full_like(scales, (top + 1) // 2) if symmetric else (-low / scales).round().clamp(1, top)
    codes = ((groups / scales).round() + zeros).clamp(0, top)
    stored = {
        "qweight": _words(codes.flatten(1), bits).T.contiguous(),
        "qzeros": _words(zeros[..., 0].T - 1, bits),
        "scales": scales[..., 0].T.half().contiguous(),
    }
    return stored, ((codes - zeros) * scales).flatten(1)


def quantized(source, out, encode=lambda name, weight: as_gptq(weight), section=None, pattern=PROJECTION):
    """`out / "stored"`, and `out / "plain"` with the same weights in float32."""
    decoded = {}

    def quantize(tensors):
        for name in list(filter(pattern.match, tensors)):
            stored, decoded[name] = encode(name, tensors.pop(name))
            tensors.update({name.removesuffix("weight") + role: tensor for role, tensor in stored.items()})

    section = section or {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
    stored = edited(source, out / "stored", lambda c: c.update(quantization_config=section), quantize)
    return stored, edited(source, out / "plain", tensors=lambda tensors: tensors.update(decoded))
