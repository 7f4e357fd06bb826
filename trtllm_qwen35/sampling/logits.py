"""The arithmetic of sampling. Logits are float32 `[..., vocabulary]`, and a setting is `[..., 1]`.

No function reads a value on the CPU or has a shape that depends on one, so a CUDA graph can hold them all.
"""

import torch
from torch import Tensor

# MurmurHash3's finalizer, and the golden ratio, as signed 32-bit numbers.
_MIXERS, _GOLDEN = (0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32), 0x9E3779B9 - 2**32


def penalize(
    logits: Tensor, counts: Tensor, in_prompt: Tensor, repetition: Tensor, presence: Tensor, frequency: Tensor
) -> Tensor:
    """`counts` says how often the reply has each token."""
    in_reply = counts > 0
    repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
    return torch.where(in_reply | in_prompt, repeated, logits) - frequency * counts - presence * in_reply


def apply_masks(logits: Tensor, masks: Tensor) -> Tensor:
    bits = masks[..., None] >> torch.arange(32, dtype=torch.int32, device=masks.device) & 1
    return logits.masked_fill(bits.flatten(-2)[..., : logits.shape[-1]] == 0, -torch.inf)


def top_k_top_p_floor(scaled: Tensor, top_k: Tensor, top_p: Tensor, candidates: int) -> Tensor:
    """The lowest logit that both filters keep. Tokens that tie with it are kept too.

    `scaled` has a maximum of 0. No row that is filtered has a `top_k` above `candidates`.
    """
    ordered = scaled.topk(candidates).values
    ranks = (top_k.long() - 1).expand(*scaled.shape[:-1], 1)
    kth = ordered.gather(-1, ranks.clamp_max(candidates - 1)).masked_fill(ranks >= candidates, -torch.inf)
    total = scaled.exp().masked_fill(scaled < kth, 0).sum(-1, keepdim=True)
    last = (ordered.exp().cumsum(-1) < top_p * total).sum(-1, keepdim=True).clamp_max(candidates - 1)
    return torch.where(top_p < 1, ordered.gather(-1, last).maximum(kth), kth)


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ (bits >> 16 & 0xFFFF)) * _MIXERS[0]
    bits = (bits ^ (bits >> 13 & 0x7FFFF)) * _MIXERS[1]
    return bits ^ (bits >> 16 & 0xFFFF)


def gumbel_noise(seeds: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    """The largest sum of a logit and its noise is a draw from the softmax. Both arguments are int32.

    The noise depends on the seed, the position in the reply and the token, and on nothing else. So every rank
    draws the same token, and a seed gives the same reply in any batch, with speculation or without.
    """
    tokens = torch.arange(vocab_size, dtype=torch.int32, device=seeds.device)
    bits = _mix(_mix(seeds + _mix(positions)) + tokens * _GOLDEN)
    uniform = (((bits & 0x7FFFFFFF) + 0.5) / 2**31).clamp_max(1 - 2**-24)
    return -(-(-uniform).log1p()).log()
