"""The tensors that a config calls for."""

from collections.abc import Iterator

from .config import FULL_ATTENTION, LINEAR_ATTENTION, TextConfig

EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head"
MTP_LAYER = "mtp.layers.0"
MLP_PARTS = ("gate_proj", "up_proj", "down_proj")


def mlp_shapes(config: TextConfig, width: int) -> Iterator[tuple[str, int, int]]:
    yield "gate_proj", width, config.hidden_size
    yield "up_proj", width, config.hidden_size
    yield "down_proj", config.hidden_size, width


def layer_linears(config: TextConfig, kind: str) -> Iterator[tuple[str, int, int]]:
    """Name, rows and columns of each linear in a layer, except the routed experts."""
    hidden = config.hidden_size
    if kind == LINEAR_ATTENTION:
        yield "linear_attn.in_proj_qkv", config.conv_dim, hidden
        yield "linear_attn.in_proj_z", config.value_dim, hidden
        yield "linear_attn.in_proj_b", config.linear_num_value_heads, hidden
        yield "linear_attn.in_proj_a", config.linear_num_value_heads, hidden
        yield "linear_attn.out_proj", hidden, config.value_dim
    else:
        query = config.num_attention_heads * config.head_dim
        yield "self_attn.q_proj", 2 * query, hidden  # each head's query, then its output gate
        yield "self_attn.k_proj", config.num_key_value_heads * config.head_dim, hidden
        yield "self_attn.v_proj", config.num_key_value_heads * config.head_dim, hidden
        yield "self_attn.o_proj", hidden, query
    stem, width = "mlp", config.intermediate_size
    if config.num_experts:
        yield "mlp.gate", config.num_experts, hidden
        yield "mlp.shared_expert_gate", 1, hidden
        stem, width = "mlp.shared_expert", config.shared_expert_intermediate_size
    for part, rows, columns in mlp_shapes(config, width):
        yield f"{stem}.{part}", rows, columns


def _layer_plain_tensors(config: TextConfig, layer: str, kind: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield f"{layer}.input_layernorm.weight", (config.hidden_size,)
    yield f"{layer}.post_attention_layernorm.weight", (config.hidden_size,)
    if kind == LINEAR_ATTENTION:
        yield f"{layer}.linear_attn.conv1d.weight", (config.conv_dim, 1, config.linear_conv_kernel_dim)
        yield f"{layer}.linear_attn.A_log", (config.linear_num_value_heads,)
        yield f"{layer}.linear_attn.dt_bias", (config.linear_num_value_heads,)
        yield f"{layer}.linear_attn.norm.weight", (config.linear_value_head_dim,)
    else:
        yield f"{layer}.self_attn.q_norm.weight", (config.head_dim,)
        yield f"{layer}.self_attn.k_norm.weight", (config.head_dim,)


def plain_tensors(config: TextConfig) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Name and shape of each tensor that is no linear's, and so is never quantized."""
    yield EMBEDDING, (config.vocab_size, config.hidden_size)
    for index, kind in enumerate(config.layer_types):
        yield from _layer_plain_tensors(config, f"model.layers.{index}", kind)
    yield "model.norm.weight", (config.hidden_size,)


def mtp_plain_tensors(config: TextConfig) -> Iterator[tuple[str, tuple[int, ...]]]:
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        yield f"mtp.{norm}.weight", (config.hidden_size,)
    yield from _layer_plain_tensors(config, MTP_LAYER, FULL_ATTENTION)
