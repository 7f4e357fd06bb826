"""Unquantized checkpoints in another tool's layout, with no label in their config."""

import pytest
from safetensors.torch import save_file

from tests.convert.helpers import rename
from tests.fixtures import edited, made, read_tensors
from trtllm_qwen35 import check

DENSE, MOE = "dense-vlm-bf16", "moe-vlm-bf16"


def each(ending, change, only=""):
    def edit(tensors):
        for name in tensors:
            if name.endswith(ending) and only in name:
                tensors[name] = change(tensors[name]).contiguous()

    return edit


def swapped(tensor):
    return tensor.transpose(1, 2)


def saved_as(folder, name, edit, framework="pt"):
    edited(made(name), folder, tensors=edit)
    tensors = {key: tensor.clone() for key, tensor in read_tensors(folder).items()}
    save_file(tensors, folder / "model.safetensors", {"format": framework})
    return folder


@pytest.mark.parametrize(
    ("name", "edit", "framework", "words"),
    [
        (DENSE, each("conv1d.weight", swapped), "pt", "MLX's layout, which we don't read: the convolutions"),
        (DENSE, rename("model.visual", "vision_tower"), "mlx", "the shards' metadata says so"),
        (MOE, rename("experts.down_proj", "switch_mlp.down_proj.weight"), "pt", "MLX's layout"),
        (DENSE, each("conv1d.weight", lambda taps: taps[:, 0]), "pt", "llama.cpp's layout"),
        (DENSE, rename("model.language_model.layers.0.mlp.", "blk.0.ffn_"), "pt", "llama.cpp's layout"),
        (DENSE, rename("layers.3.self_attn", "decoder.layers.3.self_attention"), "pt", "Megatron's layout"),
        (DENSE, rename("q_proj.weight", "q_proj.base_layer.weight"), "pt", "merge_and_unload"),
        (DENSE, rename("in_proj_qkv", "in_proj_qkvz"), "pt", "Qwen3-Next's layout"),
        (MOE, each("_proj", swapped), "pt", "a row for each input"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_the_layout_is_named(tmp_path, name, edit, framework, words):
    (finding,) = check(saved_as(tmp_path, name, edit, framework)).findings
    assert finding.code == "format-unsupported" and words in str(finding)


def test_one_odd_convolution_is_damage(tmp_path):
    (finding,) = check(saved_as(tmp_path, DENSE, each("conv1d.weight", swapped, "layers.1."))).findings
    assert finding.code == "tensor-misshapen"


def test_tensors_that_fit_are_read_whatever_the_shards_say(tmp_path):
    report = check(saved_as(tmp_path, DENSE, None, "mlx"))
    assert report.ok and "warning[metadata-mismatch]: the shards say that MLX" in str(report)
