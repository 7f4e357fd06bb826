"""The vision tower as an `mmproj` file. llama.cpp knows it as Qwen3-VL's."""

import math
from collections.abc import Iterator

from gguf import GGUFType, GGUFWriter, VisionProjectorType

from ....checkpoint.arrays import Arrays
from ....checkpoint.vision import VisionTower
from ....findings import refusal
from ....formats import PLAIN
from ..kernels import GgufType
from .tensor import Tensor, floats, matrix

ARCHITECTURE = "clip"
_NAMES = {
    "pos_embed": "v.position_embd",
    "patch_embed.proj": "v.patch_embd",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
    "norm1": "ln1",
    "norm2": "ln2",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
}
_LAYER_NORM_EPS = 1e-6


def _gguf_name(module: str) -> str:
    if module in _NAMES:
        return _NAMES[module]
    block, _, rest = module.removeprefix("blocks.").partition(".")
    return f"v.blk.{block}.{_NAMES[rest]}"


def projector_tensors(tower: VisionTower, arrays: Arrays) -> Iterator[Tensor]:
    for name, stored in tower.weights.plain.items():
        module, _, leaf = name.rpartition(".")
        values, name = arrays.floats(stored), f"{_gguf_name(module)}.{leaf}"
        if values.ndim == 5:  # one 2-D convolution for each of a patch's two frames
            yield floats(name, values[:, :, 0])
            yield floats(f"{name}.1", values[:, :, 1])
        else:
            yield floats(name, values)
    for name, linear in tower.weights.linears.items():
        # llama.cpp's tower takes no scale beside a tensor, so quantized weights are decoded.
        kind = GgufType[linear.weight.dtype] if linear.format is PLAIN else GgufType.F32
        yield from matrix(_gguf_name(name.removesuffix(".weight")), [linear], kind, arrays)


def add_projector_settings(writer: GGUFWriter, vision: VisionTower) -> None:
    config, tower = vision.config, vision.config.tower
    released = (tower.temporal_patch_size, tower.spatial_merge_size, tower.in_channels) == (2, 2, 3)
    if not released or not config.hidden_act.startswith("gelu"):
        message = "llama.cpp takes only a vision tower with the released patches, merger and activation"
        raise refusal("geometry-unsupported", message, "add --text-only", vision.folder / "config.json")
    writer.add_type(GGUFType.MMPROJ)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(VisionProjectorType.QWEN3VL)
    writer.add_vision_projection_dim(tower.out_hidden_size)
    writer.add_vision_image_size(math.isqrt(tower.num_position_embeddings) * tower.patch_size)
    writer.add_vision_patch_size(tower.patch_size)
    writer.add_vision_spatial_merge_size(tower.spatial_merge_size)
    writer.add_vision_embedding_length(tower.hidden_size)
    writer.add_vision_feed_forward_length(tower.intermediate_size)
    writer.add_vision_block_count(tower.depth)
    writer.add_vision_head_count(tower.num_heads)
    writer.add_vision_attention_layernorm_eps(_LAYER_NORM_EPS)
    writer.add_vision_use_gelu(True)
    writer.add_vision_is_deepstack_layers([False] * tower.depth)
    writer.add_vision_image_mean(config.image.mean)
    writer.add_vision_image_std(config.image.std)
