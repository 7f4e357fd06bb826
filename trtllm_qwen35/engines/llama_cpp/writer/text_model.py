"""The text model under llama.cpp's names, and in its order of value heads."""

from collections.abc import Iterator

import numpy as np
from gguf import GGUFWriter, RopeScalingType

from ....checkpoint import Checkpoint
from ....checkpoint.arrays import Arrays
from ....checkpoint.config import TextConfig
from ....checkpoint.files import read_optional_json
from ....checkpoint.layout import EMBEDDING, LM_HEAD, MLP_PARTS
from ....checkpoint.vision_config import RELEASED_ROPE_SECTIONS
from ....formats import TensorInfo
from ....formats.plain import as_linear
from ..kernels import GgufType, gguf_type
from .tensor import Tensor, floats, matrix

_NAMES = {
    LM_HEAD: "output",
    "model.norm.weight": "output_norm.weight",
    "input_layernorm.weight": "attn_norm.weight",
    "post_attention_layernorm.weight": "post_attention_norm.weight",
    "self_attn.q_norm.weight": "attn_q_norm.weight",
    "self_attn.k_norm.weight": "attn_k_norm.weight",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.out_proj": "ssm_out",
    "linear_attn.conv1d.weight": "ssm_conv1d.weight",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm.weight": "ssm_norm.weight",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.experts.gate_proj": "ffn_gate_exps",
    "mlp.experts.up_proj": "ffn_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
}


def architecture(config: TextConfig) -> str:
    return "qwen35moe" if config.num_experts else "qwen35"


def _gguf_name(name: str) -> str:
    if name in _NAMES:
        return _NAMES[name]
    layer, _, rest = name.removeprefix("model.layers.").partition(".")
    return f"blk.{layer}.{_NAMES[rest]}"


def _head_order(config: TextConfig) -> np.ndarray | None:
    """Returns llama.cpp's order of the value heads, or None if it is the checkpoint's.

    Qwen3.5 keeps each key head's value heads together. llama.cpp wants the first value head of every key
    head, then the second of each, and so on.
    """
    if config.linear_num_key_heads == config.linear_num_value_heads:
        return None
    return np.arange(config.linear_num_value_heads).reshape(config.linear_num_key_heads, -1).T.flatten()


def _row_order(config: TextConfig, name: str) -> np.ndarray | None:
    """Returns llama.cpp's row order for a tensor whose last rows belong to the value heads, or else None."""
    heads, width = _head_order(config), config.linear_value_head_dim
    if heads is None:
        return None
    if name.endswith(("in_proj_a", "in_proj_b", "A_log", "dt_bias")):
        return heads
    values = (heads[:, None] * width + np.arange(width)).flatten()
    if name.endswith(("in_proj_qkv", "conv1d.weight")):
        return np.concatenate((np.arange(2 * config.key_dim), 2 * config.key_dim + values))
    return values if name.endswith("in_proj_z") else None


def _vector(config: TextConfig, name: str, stored: TensorInfo, arrays: Arrays) -> Tensor:
    values = arrays.floats(stored)
    if name.endswith("A_log"):
        values = -np.exp(values)
    elif name.endswith("conv1d.weight"):
        values = values[:, 0]
    elif name.endswith("norm.weight") and "linear_attn" not in name:  # These are stored as w - 1.
        values = values + 1
    order = _row_order(config, name)
    return floats(_gguf_name(name), values if order is None else values[order])


def text_tensors(checkpoint: Checkpoint, arrays: Arrays) -> Iterator[Tensor]:
    config = checkpoint.config
    for name, stored in checkpoint.tensors.plain.items():
        if name == EMBEDDING:
            table = as_linear(name, stored)
            # llama.cpp takes no scale beside this tensor, which NVFP4 would need.
            kind = GgufType.Q8_0 if table.weight_scale_2 else gguf_type(checkpoint, [table])
            yield from matrix("token_embd", [table], kind, arrays)
        else:
            yield _vector(config, name, stored, arrays)
    for name, linear in checkpoint.tensors.linears.items():
        yield from matrix(
            _gguf_name(name),
            [linear],
            gguf_type(checkpoint, [linear]),
            arrays,
            shape=(linear.columns,) if name.endswith("shared_expert_gate") else None,
            row_order=_row_order(config, name),
            column_order=_head_order(config) if name.endswith("out_proj") else None,
        )
    for stem, experts in checkpoint.tensors.experts.items():
        for index, part in enumerate(MLP_PARTS):
            stack = experts[index::3]
            shape = (len(stack), stack[0].rows, stack[0].columns)
            name = _gguf_name(f"{stem}.{part}")
            yield from matrix(name, stack, gguf_type(checkpoint, stack), arrays, shape=shape)


def _add_rope(writer: GGUFWriter, checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    rotated = int(config.head_dim * config.partial_rotary_factor)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_rope_dimension_count(rotated)
    # For text, every section turns with the same position.
    sections = checkpoint.vision.config.rope_sections if checkpoint.vision else RELEASED_ROPE_SECTIONS
    writer.add_rope_dimension_sections([*sections, 0])
    if yarn := dict(config.yarn):
        writer.add_rope_scaling_type(RopeScalingType.YARN)
        writer.add_rope_scaling_factor(yarn["factor"])
        writer.add_rope_scaling_orig_ctx_len(int(yarn["original_max_position_embeddings"]))


def _add_sampling(writer: GGUFWriter, checkpoint: Checkpoint) -> None:
    """Adds sampling defaults for requests that set none. llama.cpp's are not the API's or the model's."""
    saved = read_optional_json(checkpoint.folder / "generation_config.json")
    numbers = {key: value for key, value in saved.items() if type(value) in (int, float)}
    writer.add_sampling_temp(numbers.get("temperature", 1.0))
    writer.add_sampling_top_k(int(numbers.get("top_k", 0)))
    writer.add_sampling_top_p(numbers.get("top_p", 1.0))
    writer.add_sampling_min_p(numbers.get("min_p", 0.0))


def add_text_settings(writer: GGUFWriter, checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    assert config.full_attention_interval is not None
    writer.add_block_count(config.num_hidden_layers)
    writer.add_full_attention_interval(config.full_attention_interval)
    writer.add_context_length(config.longest_context)
    writer.add_embedding_length(config.hidden_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.value_dim)
    if config.num_experts:
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
        writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)
    else:
        writer.add_feed_forward_length(config.intermediate_size)
    _add_rope(writer, checkpoint)
    _add_sampling(writer, checkpoint)
