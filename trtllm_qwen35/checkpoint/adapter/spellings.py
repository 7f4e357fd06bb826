"""How each trainer names an adapter's tensors, restated as PEFT names them."""

import re

from ...formats import TensorInfo

_WRAPPERS = re.compile(r"(?<![^.])(?:_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_RENAMED = (
    (r"^base_model\.model\.", ""),
    (r"\.(base_layer|modules_to_save(\.default)?)\.(?!.*lora_)", "."),
    (r"\.(lora_\w+)(\.default)?(\.weight)?$", r".\1"),
    # Tinker
    (r"(?<![^.])unembed_tokens\.", "lm_head."),
    (r"(\.experts(?:\.\d+)?)\.w1\.", r"\1.gate_proj."),
    (r"(\.experts(?:\.\d+)?)\.w2\.", r"\1.down_proj."),
    (r"(\.experts(?:\.\d+)?)\.w3\.", r"\1.up_proj."),
    # KTransformers, under LLaMA-Factory
    (r"^(layers\.\d+)\.experts\.(gate|up|down)_lora_a$", r"model.\1.mlp.experts.\2_proj.lora_A"),
    (r"^(layers\.\d+)\.experts\.(gate|up|down)_lora_b$", r"model.\1.mlp.experts.\2_proj.lora_B"),
)
_RENAMED_IN_MLX = (
    (r"^vision_tower\.", "visual."),
    (r"\.m$", ".lora_magnitude_vector"),
    (r"\.switch_mlp\.(\w+)\.lora_a$", r".experts.\1.lora_A"),
    (r"\.switch_mlp\.(\w+)\.lora_b$", r".experts.\1.lora_B"),
    # Elsewhere MLX multiplies from the right, so `lora_a @ lora_b` is an embedding's update, and the
    # transpose of a linear's. PEFT has it the other way round.
    (r"(embed_tokens|pos_embed)\.lora_a$", r"\1.lora_B"),
    (r"(embed_tokens|pos_embed)\.lora_b$", r"\1.lora_A"),
    (r"\.lora_a$", ".lora_embedding_B"),
    (r"\.lora_b$", ".lora_embedding_A"),
)


def respelled(tensor: TensorInfo, *, is_mlx: bool) -> str:
    """Returns PEFT's name: `lora_A` or `lora_B` for factors of `B @ A`, `lora_embedding_*` if transposed."""
    name = _WRAPPERS.sub("", tensor.name)
    for pattern, replacement in _RENAMED_IN_MLX if is_mlx else _RENAMED:
        name = re.sub(pattern, replacement, name)
    return name
