"""FlashInfer's sampling kernels, which some hosts' samplers call. A row has its own k and p."""

import torch

from . import stubs
from .kernel import launch, require


def _by_row(setting):
    return torch.as_tensor(setting).reshape(-1, 1)


def softmax(logits, temperature=None, enable_pdl=None):
    return (logits.float() / _by_row(1 if temperature is None else temperature)).softmax(-1)


def top_k_mask_logits(logits, top_k):
    last = (_by_row(top_k).long().clamp(max=logits.shape[1]) - 1).expand(len(logits), 1)
    least = logits.sort(descending=True).values.gather(1, last)
    return logits.masked_fill(logits < least, -torch.inf)


def top_p_renorm_probs(probs, top_p):
    ordered, order = probs.sort(descending=True)
    beyond = ordered.cumsum(-1) - ordered >= _by_row(top_p)
    kept = probs.masked_fill(beyond.scatter(1, order, beyond), 0)
    return kept / kept.sum(-1, keepdim=True)


def sampling_from_probs(probs, deterministic=True, generator=None, check_nan=False):
    require(not probs.isnan().any(), "probabilities must not be NaN")
    return torch.multinomial(probs, 1, generator=generator)[:, 0].int()


def top_k_sampling_from_probs(probs, top_k, **options):
    return sampling_from_probs(top_k_mask_logits(probs, top_k).clamp_min(0), **options)


def top_p_sampling_from_probs(probs, top_p, **options):
    return sampling_from_probs(top_p_renorm_probs(probs, top_p), **options)


def top_k_top_p_sampling_from_logits(logits, top_k, top_p, filter_apply_order, **options):
    if filter_apply_order != "top_k_first":
        raise NotImplementedError("the rig applies top-k first")
    return top_p_sampling_from_probs(softmax(top_k_mask_logits(logits, top_k)), top_p, **options)


def install():
    for stand_in in (
        softmax,
        top_k_mask_logits,
        top_p_renorm_probs,
        sampling_from_probs,
        top_k_sampling_from_probs,
        top_p_sampling_from_probs,
        top_k_top_p_sampling_from_logits,
    ):
        stubs.provide(f"flashinfer.sampling.{stand_in.__name__}", launch(stand_in.__name__)(stand_in))
