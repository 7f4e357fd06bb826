"""The kernel behind the default TRTLLM attention backend, and the VANILLA backend's unrounded FP8 cache."""

import copy
import types

import torch
import torch.nn.functional as F

from . import capturable, formats, hooks, kv_cache, rope, stubs
from .config import settings
from .kernel import FLOATS, FP8, launch, require, require_dtype, require_sm
from .ops.registry import native

_HEAD_SIZES = (32, 48, 64, 80, 96, 104, 112, 128, 144, 160, 192, 224, 256)
_CAUSAL = 1
_NO_ROPE, _GPTJ, _NEOX = 0, 1, 2
# The binding takes these by position; "_" marks one that doesn't affect the result here.
_DENSE_ARGUMENTS = """
    qkv k v output output_sf out_dtype _ kv_lengths _ _ _ context_lengths request_types _ block_offsets
    pool_pointers _ _ kv_quant kv_dequant out_scale _ cos_sin _ _ _ sinks _ _ _ layer heads kv_heads
    head_size _ _ _ window _ _ mask _ q_scaling position_type rotary_dim _ _ _ max_positions paged _ is_mla
    _ _ _ _ _ _ mrope_cos_sin mrope_deltas _ chunk_size _ draft_mode draft_layout
"""
# The binding of a host that has sparse attention.
_SPARSE_ARGUMENTS = """
    qkv k v output output_sf _ kv_lengths _ _ _ context_lengths request_types block_offsets
    pool_pointers _ _ kv_quant kv_dequant out_scale _ cos_sin _ _ _ sinks _ _ _ layer heads kv_heads
    head_size _ _ _ window _ _ mask _ q_scaling position_type rotary_dim _ _ _ max_positions paged _ is_mla
    _ _ _ _ _ _ mrope_cos_sin mrope_deltas _ chunk_size _ draft_mode draft_layout
    sparse_kv _ sparse_blocks _ _ _ skip_in_prefill skip_in_decode _ _ _ _ _ _ _
"""
_NAMES_BY_COUNT = {len(names.split()): names.split() for names in (_DENSE_ARGUMENTS, _SPARSE_ARGUMENTS)}
_UNSUPPORTED = (
    "k", "sinks", "mrope_cos_sin", "mrope_deltas", "chunk_size",
    "sparse_kv", "sparse_blocks", "skip_in_prefill", "skip_in_decode",
)  # fmt: skip


@native(
    "(int num_heads, int num_kv_heads, int head_size, int? tokens_per_block, int mask_type, int quant_mode,"
    " bool use_paged_context_fmha, bool is_mla_enable) -> bool"
)
def attention_supports_nvfp4_output(heads, kv_heads, head_size, block, mask, quant_mode, paged, is_mla):
    from tensorrt_llm.quantization import QuantMode

    return settings.sm in (100, 103) and not is_mla and QuantMode(quant_mode).has_fp8_kv_cache()


def _rotate(call, x, positions):
    if call.position_type == _NO_ROPE:
        return x
    table = call.cos_sin.view(-1, call.rotary_dim // 2, 2)[positions]
    return rope.rotate(x, table[..., 0], table[..., 1], neox=call.position_type == _NEOX)


def _project(call, qkv, positions):
    """Rotated queries, and the keys and values as the cache holds them: [2, tokens, heads, dim]."""
    pool = kv_cache.pool_at(call.pool_pointers)
    q, k, v = qkv.float().view(len(qkv), -1, call.head_size).split([call.heads, *[call.kv_heads] * 2], 1)
    new = torch.stack([_rotate(call, k, positions), v])
    if pool.dtype == FP8:
        new = new * call.kv_quant
    return _rotate(call, q, positions), formats.round_fp8(new) if call.cache.dtype == FP8 else new


def _attend(call, qkv, table, length):
    """Appends one sequence's new tokens to its pages, which then hold `length`, and attends to them."""
    size, by_token = call.cache.shape[2], call.cache.transpose(1, 2)
    places = table[torch.arange(length) // size], torch.arange(length) % size
    positions = torch.arange(length - len(qkv), length)
    written = places[0][positions]
    require(not any(map(call.pool.is_published, set(written.tolist()))), "a published block is written")
    q, new = _project(call, qkv, positions)
    by_token[written, places[1][positions]] = new.transpose(0, 1).to(by_token.dtype)
    k, v = (by_token[places].float() * call.cache_scale).permute(1, 2, 0, 3)
    distance = positions[:, None] - torch.arange(length)
    return F.scaled_dot_product_attention(
        q.transpose(0, 1),
        k,
        v,
        attn_mask=(distance >= 0) & (distance < call.window),
        scale=call.scale,
        enable_gqa=True,
    ).transpose(0, 1)


def _attend_in_a_graph(call, tables):
    """`_attend` for a batch of decodes."""
    tokens, size = len(call.qkv) // len(tables), call.cache.shape[2]
    positions = call.kv_lengths[:, None].long() - tokens + torch.arange(tokens)
    q, new = _project(call, call.qkv, positions.flatten())
    new = new.transpose(0, 1).unflatten(0, positions.shape)
    call.cache.transpose(1, 2)[tables.gather(1, positions // size), positions % size] = new.to(
        call.cache.dtype
    )
    q = q.unflatten(0, positions.shape) * call.cache_scale
    return (capturable.attend(q, call.cache, tables, positions, call.scale) * call.cache_scale).flatten(0, 1)


def _tokens_of_each_decode(call, tokens, decodes):
    if not decodes:
        return 0
    require(tokens % decodes == 0, "every decoding request must have the same number of tokens")
    each, (enabled, in_use, _) = tokens // decodes, call.draft_mode
    if enabled and in_use:
        laid_out_for = call.draft_layout[1].shape[1]
        require(each == laid_out_for, f"the mode for drafts is set to {laid_out_for} tokens, not {each}")
    else:
        require(each == 1 or settings.sm in (100, 103), f"{each} tokens a decode need the mode for drafts")
    return each


def _require_a_kernel_for_prompts(call, is_prompt):
    """Without the paged kernel, a prompt would attend to its own chunk alone."""
    has_history = (call.kv_lengths[: len(is_prompt)].cpu() > call.context_lengths[: len(is_prompt)].cpu())[
        is_prompt.cpu()
    ]
    require(
        call.paged or not has_history.any(), "a prompt reads earlier tokens only with paged context attention"
    )
    if call.paged and call.pool.dtype == FP8 and call.output.dtype in FLOATS:
        require_sm(settings.sm in (100, 103) or (settings.sm == 90 and call.qkv.dtype != torch.float16))


def _attend_each(call):
    pool = call.pool = kv_cache.pool_at(call.pool_pointers)
    # A layer's heads may be of another width than the cache's, if they fill the same bytes.
    call.cache = pool.layers[call.layer].flatten(3).unflatten(3, (call.kv_heads, call.head_size))
    call.cache_scale = call.kv_dequant if pool.dtype == FP8 else 1
    call.scale = call.head_size**-0.5 / call.q_scaling
    is_prompt = call.request_types == 0
    width = call.block_offsets.shape[-1] if pool.enable_block_reuse else 1
    tables = call.block_offsets[0, : len(is_prompt), 0, :width].long()
    if is_prompt.any():
        _require_a_kernel_for_prompts(call, is_prompt)
    prompt_tokens = sum(call.context_lengths[is_prompt].tolist())
    each = _tokens_of_each_decode(call, len(call.qkv) - prompt_tokens, int((~is_prompt).sum()))
    if settings.capturable and not is_prompt.any():
        return _attend_in_a_graph(call, tables)
    counts = call.context_lengths.masked_fill(~is_prompt, each).tolist()
    sequences = zip(call.qkv.split(counts), tables, call.kv_lengths.tolist(), strict=True)
    return torch.cat([_attend(call, *sequence) for sequence in sequences])


@launch("attention")
def _attention(*args):
    if len(args) not in _NAMES_BY_COUNT:
        raise NotImplementedError(f"the rig knows no attention binding with {len(args)} arguments")
    call = types.SimpleNamespace(**dict(zip(_NAMES_BY_COUNT[len(args)], args, strict=True)))
    extras = (getattr(call, name, None) for name in _UNSUPPORTED)
    plain = call.mask == _CAUSAL and call.position_type in (_NO_ROPE, _GPTJ, _NEOX) and not call.is_mla
    if not plain or any(extra is not None for extra in extras):
        raise NotImplementedError("the rig has only causal attention on fused QKV, with plain RoPE or none")
    require_dtype("qkv", call.qkv, *FLOATS)
    require(call.qkv.is_contiguous(), "qkv must be contiguous")
    require(call.head_size in _HEAD_SIZES, f"head size must be one of {_HEAD_SIZES}, not {call.head_size}")
    require(call.heads % call.kv_heads == 0, "query heads must be a multiple of key heads")
    cache_dtype = kv_cache.pool_at(call.pool_pointers).dtype
    require(cache_dtype in (FP8, call.qkv.dtype), f"a {cache_dtype} cache can't hold {call.qkv.dtype}")

    y = _attend_each(call).flatten(1)
    if call.output.dtype == torch.uint8:
        y = y * call.out_scale
        packed, scales = formats.to_nvfp4(y)
        formats.carry(call.output.copy_(packed), y)
        call.output_sf.view(-1).copy_(scales)
    elif call.output.dtype == FP8:
        y = y * call.out_scale
        formats.carry(call.output.copy_(formats.round_fp8(y)), y)
    else:
        call.output.copy_(y)


def _adapt_vanilla(module):
    backend = module.VanillaAttention
    forward = backend.forward

    @launch("vanilla attention")
    def as_one_kernel(self, q, k, v, metadata, **kwargs):
        manager = metadata.kv_cache_manager
        if manager is None or manager.get_buffers(self.layer_idx).dtype == manager.impl.dtype:
            return forward(self, q, k, v, metadata, **kwargs)
        unquantized = copy.copy(self)
        unquantized.quant_config = None
        return forward(unquantized, q.float(), k.float(), v.float(), metadata, **kwargs).to(q.dtype)

    def with_this_steps_lengths(self, q, k, v, metadata, **kwargs):
        """Its lengths and blocks are Python lists, so a CUDA graph keeps those of its capture."""
        return as_one_kernel(self, q, k, v, copy.copy(metadata), **kwargs)

    backend.forward = with_this_steps_lengths


def install():
    stubs.provide("tensorrt_llm.bindings.internal.thop.attention", _attention)
    hooks.after_import("tensorrt_llm._torch.attention_backend.vanilla", _adapt_vanilla)
