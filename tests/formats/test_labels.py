"""The tensors decide what a module is, and a layout that we can't read is named."""

import re

import pytest
import torch
from safetensors.torch import save_file

from tests.convert.helpers import convert, drop, largest_error, logits_of
from tests.fixtures import edited, expected, made, read_tensors
from tests.formats.checkpoints import other
from tests.formats.integers import quantized
from trtllm_qwen35 import Qwen35Error, check, open_checkpoint
from trtllm_qwen35.findings import Severity

BF16 = "dense-vlm-bf16"
UP = "model.language_model.layers.0.mlp.up_proj"


def relabelled(folder, out, change):
    return edited(folder, out, lambda config: config.setdefault("quantization_config", {}).update(change))


@pytest.mark.parametrize(
    ("find", "name", "change"),
    [
        (other, "dense-text-gptq", {"bits": 8}),
        (other, "dense-text-gptq", {"bits": 3}),
        (other, "dense-text-gptq", {"checkpoint_format": "marlin"}),
        (other, "dense-vlm-awq", {"version": "GEMV"}),
        (other, "dense-vlm-qwen_fp8", {"weight_block_size": [64, 64]}),
        (other, "dense-text-ct_int4", {"config_groups": {"0": {"weights": {"num_bits": 8}}}}),
        (made, BF16, {"quant_method": "bitsandbytes", "load_in_4bit": True}),
        (made, BF16, {"quant_method": "modelopt", "quant_algo": "MXFP8"}),
    ],
)
def test_a_wrong_label_is_a_warning_that_convert_mends(tmp_path, find, name, change):
    folder = relabelled(find(name), tmp_path / "in", change)
    (finding,) = open_checkpoint(folder).findings
    assert (finding.code, finding.severity) == ("metadata-mismatch", Severity.WARNING)
    assert largest_error(folder, find(name)) < 1e-4
    assert "needs-convert" in {f.code for f in check(folder, trtllm="1.3.0rc29", gpu="b200").findings}
    assert open_checkpoint(convert(folder, tmp_path / "out")).findings == ()


def test_symmetric_zero_points_show_their_own_convention(tmp_path):
    folder = relabelled(other("dense-text-gptq"), tmp_path, {"checkpoint_format": "gptq_v2"})
    assert largest_error(folder, other("dense-text-gptq")) < 1e-4


@pytest.mark.parametrize("name", ["dense-vlm-auto_round", "moe-text-auto_round_asym"])
def test_auto_round_keeps_its_values_as_a_gptq_copy(tmp_path, name):
    assert largest_error(convert(other(name), tmp_path / "out"), other(name)) < 1e-4


def test_a_rotation_at_run_time_is_refused(tmp_path):
    change = {"transform_config": {"config_groups": {"v": {"apply": [{"location": "input"}]}}}}
    with pytest.raises(Qwen35Error, match=r"format-unsupported.*rotation"):
        open_checkpoint(relabelled(other("dense-text-ct_int4"), tmp_path, change))


def zeros(dtype, *shape):
    return torch.zeros(shape, dtype=getattr(torch, dtype))


@pytest.mark.parametrize(
    ("tool", "tensors"),
    [
        ("bitsandbytes", {"weight": zeros("uint8", 64, 1), "weight.absmax": zeros("uint8", 2)}),
        ("bitsandbytes", {"weight": zeros("int8", 8, 8), "SCB": zeros("float32", 8)}),
        ("HQQ", {"W_q": zeros("uint8", 8, 8)}),
        ("ExLlamaV3", {"trellis": zeros("int16", 8, 8, 64)}),
        ("ExLlamaV2", {"q_weight": zeros("int32", 8, 8)}),
        (
            "MLX",
            {"weight": zeros("int32", 8, 8), "scales": zeros("half", 8, 1), "biases": zeros("half", 8, 1)},
        ),
        ("MXFP4", {"weight_packed": zeros("uint8", 8, 16), "weight_scale": zeros("uint8", 8, 1)}),
        ("Marlin", {"B": zeros("int32", 8, 8), "s": zeros("half", 1, 8)}),
        (
            "3-bit",
            {
                "qweight": zeros("int32", 3, 32),
                "qzeros": zeros("int32", 1, 3),
                "scales": zeros("half", 1, 32),
            },
        ),
    ],
)
def test_another_tools_layout_is_named_even_without_a_label(tmp_path, tool, tensors):
    def replace(stored):
        del stored[f"{UP}.weight"]
        stored |= {f"{UP}.{role}": tensor for role, tensor in tensors.items()}

    (finding,) = check(edited(made(BF16), tmp_path, tensors=replace)).findings
    assert finding.code == "format-unsupported" and tool in finding.message and "BF16" in finding.fix


def test_an_unknown_label_is_named_where_the_tensors_cannot_be_read(tmp_path):
    folder = relabelled(made(BF16), tmp_path / "in", {"quant_method": "quark"})
    (finding,) = check(edited(folder, tmp_path / "out", tensors=lambda t: t.pop(f"{UP}.weight"))).findings
    assert finding.code == "format-unsupported" and "quark" in finding.message


def as_int8(scale_shape):
    """ModelOpt's and compressed-tensors' formula: the codes times the scale."""

    def encode(name, weight):
        largest = weight.float().abs().amax(1, keepdim=True)
        scale = (largest if scale_shape else largest.max()) / 127
        codes = (weight / scale).round().to(torch.int8)
        return {"weight": codes, "weight_scale": scale.reshape(scale_shape)}, codes * scale

    return encode


@pytest.mark.parametrize("scale_shape", [(), (-1,), (-1, 1)])
def test_int8_in_every_module(tmp_path, scale_shape):
    every_matrix = re.compile(
        r".*(proj(_\w+)?|gate|embed_tokens|lm_head|qkv|fc\d?)(?<!patch_embed.proj)\.weight$"
    )
    section = {"quant_method": "modelopt", "quant_algo": "W8A16"}
    stored, plain = quantized(made(BF16), tmp_path, as_int8(scale_shape), section, every_matrix)
    assert read_tensors(stored)["model.language_model.embed_tokens.weight"].dtype is torch.int8
    ids, _ = expected(made(BF16))
    for folder in (stored, convert(stored, tmp_path / "copy")):
        assert (logits_of(folder, ids) - logits_of(plain, ids)).abs().max() < 1e-4
    assert "Humming INT8" in check(stored, gpu="rtx3090", trtllm="1.2.1").figures["kernels"]


def stack_experts(spell, transpose=False):
    def edit(tensors):
        for first in [name for name in tensors if ".experts.0.gate_proj." in name]:
            stem, _, role = first.partition(".0.gate_proj.")
            count = sum(name.startswith(stem) and name.endswith(f"down_proj.{role}") for name in tensors)
            gate, up, down = (
                torch.stack([tensors.pop(f"{stem}.{i}.{part}_proj.{role}") for i in range(count)])
                for part in ("gate", "up", "down")
            )
            both = torch.cat((gate, up), 1) if gate.dim() > 1 else torch.stack((gate, up), 1)
            for name, stack in (("gate_up_proj", both), ("down_proj", down)):
                flips = transpose and stack.dim() == 3
                tensors[f"{stem}.{name}{spell(role)}"] = stack.mT.contiguous() if flips else stack

    return edit


@pytest.mark.parametrize(
    ("find", "name", "spell"),
    [
        (made, "moe-text-nvfp4", lambda role: "" if role == "weight" else f"_{role}"),
        (made, "moe-text-fp8", lambda role: f".{role}"),
        (other, "moe-vlm-qwen_fp8", lambda role: role.removeprefix("weight")),
        (other, "moe-text-ct_w8a8", lambda role: f".{role}"),
    ],
)
def test_quantized_experts_that_are_stacked(tmp_path, find, name, spell):
    folder = edited(find(name), tmp_path / "in", tensors=stack_experts(spell))
    assert open_checkpoint(folder).stacked_experts and largest_error(folder, find(name)) < 1e-4
    assert read_tensors(convert(folder, tmp_path / "out")).keys() == read_tensors(find(name)).keys()
    assert "stacked" in str(check(folder, trtllm="1.3.0rc29", gpu="b200"))


def test_stacks_that_are_transposed_are_refused_as_stacks(tmp_path):
    folder = edited(made("moe-text-nvfp4"), tmp_path, tensors=stack_experts(lambda role: f".{role}", True))
    with pytest.raises(Qwen35Error, match=r"format-unsupported.*stacked"):
        open_checkpoint(folder)


@pytest.mark.parametrize(("file", "shards"), [("model-mtp.safetensors", 2), ("extra.safetensors", 1)])
def test_an_mtp_file_that_the_index_does_not_list(tmp_path, file, shards):
    tensors = read_tensors(made(BF16))
    head = {name: tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")}
    folder = edited(made(BF16), tmp_path / "in", tensors=drop("mtp."), shards=shards)
    assert not open_checkpoint(folder).has_mtp
    save_file(head, folder / file)
    (folder / "other.safetensors").write_text("not the model's")
    assert open_checkpoint(folder).mtp_tensors.linears
    assert head.keys() <= read_tensors(convert(folder, tmp_path / "out")).keys()
