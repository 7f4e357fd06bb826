"""FlashInfer's paged attention and out-of-place rotation, which AutoDeploy uses by default."""

import itertools

import torch
import torch.nn.functional as F

from . import hooks, rope, stubs
from .config import settings
from .kernel import FLOATS, FP8, launch, require, require_dtype


def _sequence_lengths(page_starts, last_page_lengths, page_size):
    return (page_starts.diff() - 1).clamp_min(0) * page_size + last_page_lengths


@launch("flashinfer get_batch_indices_positions")
def _rows_and_positions(starts, lengths, tokens):
    rows = torch.repeat_interleave(starts.diff())
    require(len(rows) == tokens, "the sequences must cover every token")
    return rows, lengths[rows] - starts[rows + 1] + torch.arange(tokens)


def _keys_and_values(cache, layout):
    """Views as [page, token, head, dim], of a pair of tensors or of one with the pair on its second axis."""
    require(layout in ("NHD", "HND"), f"there is no layout {layout}")
    halves = cache.unbind(1) if isinstance(cache, torch.Tensor) else cache
    return [half.transpose(1, 2) if layout == "HND" else half for half in halves]


@launch("flashinfer append_paged_kv_cache")
def _append(
    append_key,
    append_value,
    batch_indices,
    positions,
    paged_kv_cache,
    kv_indices,
    kv_indptr,
    kv_last_page_len,
    kv_layout="NHD",
):
    caches = _keys_and_values(paged_kv_cache, kv_layout)
    for new, cache in zip((append_key, append_value), caches, strict=True):
        require_dtype("key and value", new, cache.dtype)
        pages = kv_indices[kv_indptr[batch_indices] + positions // cache.shape[1]]
        cache[pages, positions % cache.shape[1]] = new


class _Prefill:
    def __init__(self, workspace, layout, **options):
        self.layout = layout

    @launch("flashinfer plan")
    def plan(self, starts, page_starts, pages, last, heads, kv_heads, width, page_size, causal, **options):
        require(causal and width in (64, 128, 256), "attention must be causal, with heads of 64, 128 or 256")
        self.spans = list(itertools.pairwise(starts.tolist()))
        self.pages = [pages[first:end].clone() for first, end in itertools.pairwise(page_starts.tolist())]
        self.lengths = _sequence_lengths(page_starts, last, page_size).tolist()
        if "seq_lens" in options:
            require(options["seq_lens"].tolist() == self.lengths, "seq_lens must be what the pages hold")
        self.scale = options["sm_scale"]

    @launch("flashinfer run")
    def run(self, queries, paged_kv_cache, k_scale, v_scale, enable_pdl=None):
        caches = _keys_and_values(paged_kv_cache, self.layout)
        require_dtype("query", queries, *FLOATS)
        require_dtype("cache", caches[0], queries.dtype, FP8)
        out = torch.full_like(queries, torch.nan)  # rows that the plan leaves out are never written
        for (first, end), pages, length in zip(self.spans, self.pages, self.lengths, strict=True):
            k, v = (cache[pages].flatten(0, 1)[:length].float().transpose(0, 1) for cache in caches)
            seen = torch.ones(end - first, length, dtype=torch.bool).tril(length - (end - first))
            q = queries[first:end].float().transpose(0, 1)
            y = F.scaled_dot_product_attention(
                q, k * k_scale, v * v_scale, seen, scale=self.scale, enable_gqa=True
            )
            out[first:end] = y.transpose(0, 1)
        return out


class _Decode(_Prefill):
    def plan(self, page_starts, pages, last, *args, **options):
        super().plan(torch.arange(len(page_starts)), page_starts, pages, last, *args, causal=True, **options)
        # Some hosts write to these as they warm up for a CUDA graph.
        buffers = (tensor.clone() for tensor in (page_starts, pages, last))
        self._paged_kv_indptr_buf, self._paged_kv_indices_buf, self._paged_kv_last_page_len_buf = buffers


@launch("flashinfer rope")
def _rotated(positions, query, key, head_size, cos_sin, is_neox=True):
    require_dtype("cos_sin_cache", cos_sin, torch.float32)
    require(head_size in (64, 128, 256, 512), f"head size must be 64, 128, 256 or 512, not {head_size}")
    cos, sin = cos_sin[positions.long()].chunk(2, dim=-1)
    turned = (rope.rotate(x.view(len(x), -1, head_size), cos, sin, is_neox) for x in (query, key))
    return tuple(x.flatten(1).to(query.dtype) for x in turned)


def _keep_precision(module):
    """The host rounds to an FP8 cache in Python, so with `round_activations` off it gets a wide one."""
    initializers = module.FlashInferAttention.get_cache_initializers

    def get_cache_initializers(node, config):
        return initializers(node, config if settings.round_activations else type(config)())

    module.FlashInferAttention.get_cache_initializers = staticmethod(get_cache_initializers)


def install():
    stand_ins = {
        "get_seq_lens": _sequence_lengths,
        "get_batch_indices_positions": _rows_and_positions,
        "page.append_paged_kv_cache": _append,
        "BatchPrefillWithPagedKVCacheWrapper": _Prefill,
        "BatchDecodeWithPagedKVCacheWrapper": _Decode,
        "rope.apply_rope_with_cos_sin_cache": _rotated,
    }
    for name, stand_in in stand_ins.items():
        stubs.provide(f"flashinfer.{name}", stand_in)
    hooks.after_import("tensorrt_llm._torch.auto_deploy.custom_ops.flashinfer_attention", _keep_precision)
