"""Reading what real saves hold, and refusing the rest by name."""

import json
import pickle
import re

import pytest
import torch

from tests.fixtures import SHARED, edited, expected, made, relative_error
from tests.reference import transformers_logits
from trtllm_qwen35 import Qwen35Error, open_checkpoint
from trtllm_qwen35.checkpoint.config import names_qwen3_5, parse_config
from trtllm_qwen35.formats import FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR, INT4, NVFP4, PLAIN

LAYER = "model.language_model.layers.0"


def refusal_of(folder):
    with pytest.raises(Qwen35Error) as caught:
        open_checkpoint(folder)
    return caught.value.findings[0].code, str(caught.value)


def rename(pattern, replacement):
    def edit(tensors):
        renamed = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
        assert renamed.keys() != tensors.keys()
        tensors.clear()
        tensors.update(renamed)

    return edit


@pytest.mark.parametrize(
    ("name", "architecture", "formats"),
    [
        ("dense-vlm-bf16", "Qwen3_5ForConditionalGeneration", set()),
        ("dense-vlm-mixed", "Qwen3_5ForConditionalGeneration", {FP8_TENSOR, NVFP4}),
        ("dense-text-fp8-channel", "Qwen3_5ForCausalLM", {FP8_CHANNEL}),
        ("dense-text-fp8-block", "Qwen3_5ForCausalLM", {FP8_BLOCK}),
        ("dense-text-int4-awq", "Qwen3_5ForCausalLM", {INT4}),
        ("moe-vlm-recipe", "Qwen3_5MoeForConditionalGeneration", {FP8_TENSOR, NVFP4}),
        ("moe-text-nvfp4", "Qwen3_5MoeForCausalLM", {NVFP4}),
    ],
)
def test_architecture_and_formats_come_from_the_tensors(name, architecture, formats):
    checkpoint = open_checkpoint(made(name))
    assert checkpoint.architecture == architecture
    assert checkpoint.has_mtp == ("vlm" in name)
    assert set(checkpoint.bytes_by_format()) == formats | {PLAIN}
    assert checkpoint.findings == ()


@pytest.mark.parametrize(
    "edit",
    [
        rename(r"^model\.language_model\.", "model."),
        rename(r"^model\.language_model\.", "model.language_model.language_model.language_model."),
        rename(r"^model\.language_model\.", "language_model.model."),
        rename(r"^model\.visual\.", "model.language_model.visual."),
        rename(r"^", "_orig_mod."),
    ],
)
def test_any_prefix_gives_the_same_model(tmp_path, edit):
    folder = edited(made("dense-vlm-mixed"), tmp_path, tensors=edit, shards=2)
    assert relative_error(transformers_logits(folder)[1], expected(folder)[1]) < 1e-4


def test_a_text_only_fine_tune_that_kept_the_multimodal_config(tmp_path):
    def drop(tensors):
        for name in [name for name in tensors if "visual" in name or name.startswith("mtp")]:
            del tensors[name]

    checkpoint = open_checkpoint(edited(made("dense-vlm-bf16"), tmp_path, tensors=drop))
    assert (checkpoint.architecture, checkpoint.has_vision, checkpoint.has_mtp) == (
        "Qwen3_5ForCausalLM",
        False,
        False,
    )


def test_a_stored_head_wins_over_a_config_that_says_tied(tmp_path):
    folder = edited(made("dense-text-fp8"), tmp_path, config=lambda c: c.update(tie_word_embeddings=True))
    assert relative_error(transformers_logits(folder)[1], expected(folder)[1]) < 1e-4


@pytest.mark.parametrize("name", ["dense-vlm-recipe", "dense-vlm-nvfp4-kv", "dense-text-fp8-block"])
def test_either_metadata_file_alone_says_the_same(tmp_path, name):
    inline = edited(made(name), tmp_path / "inline")
    (inline / "hf_quant_config.json").unlink()
    separate = edited(made(name), tmp_path / "separate", config=lambda c: c.pop("quantization_config"))
    first, second = open_checkpoint(inline), open_checkpoint(separate)
    for field in ("algorithm", "kv_cache", "layers", "excluded", "modelopt_version"):
        assert getattr(first.metadata, field) == getattr(second.metadata, field)
    assert first.findings == second.findings == ()


def test_wrong_metadata_is_reported_and_not_believed(tmp_path):
    folder = edited(
        made("dense-vlm-nvfp4-mlp"),
        tmp_path,
        quant=lambda q: q["quantization"].pop("exclude_modules"),
        config=lambda c: c.pop("quantization_config"),
    )
    (finding,) = open_checkpoint(folder).findings
    assert finding.code == "metadata-mismatch" and "in_proj_qkv is unquantized, not NVFP4" in finding.message
    assert relative_error(transformers_logits(folder)[1], expected(folder)[1]) < 1e-4


def test_an_unknown_algorithm_is_a_warning_where_the_tensors_are_readable(tmp_path):
    folder = edited(
        made("dense-vlm-nvfp4-mlp"), tmp_path, quant=lambda q: q["quantization"].update(quant_algo="MXFP4")
    )
    (finding,) = open_checkpoint(folder).findings
    assert finding.code == "metadata-mismatch" and "MXFP4" in finding.message


@pytest.mark.parametrize(
    ("edit", "code", "words"),
    [
        (lambda t: t.pop("lm_head.weight"), "tensor-missing", "lm_head.weight"),
        (lambda t: t.pop(f"{LAYER}.mlp.up_proj.weight_scale_2"), "tensor-missing", "up_proj.weight_scale_2"),
        (
            lambda t: t.pop(f"{LAYER}.linear_attn.in_proj_z.weight_scale"),
            "tensor-missing",
            "in_proj_z.weight_scale",
        ),
        (
            lambda t: t.update({f"{LAYER}.linear_attn.A_log": torch.ones(5)}),
            "tensor-misshapen",
            "A_log (F32 [5])",
        ),
        (
            lambda t: t.update({f"{LAYER}.linear_attn.in_proj_a.weight_scale": torch.ones(())}),
            "tensor-misshapen",
            "in_proj_a.weight_scale",
        ),
        (lambda t: t.update({"model.norm.weight": torch.ones(128)}), "tensor-duplicate", "model.norm.weight"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, edit, code, words):
    found, message = refusal_of(edited(made("dense-vlm-mixed"), tmp_path, tensors=edit))
    assert found == code and words in message


def test_a_missing_expert_is_named(tmp_path):
    name = "model.layers.2.mlp.experts.11.down_proj.weight"
    assert name in refusal_of(edited(made("moe-text-fp8"), tmp_path, tensors=lambda t: t.pop(name)))[1]


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda file: file.unlink(), "shard-missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "shard-damaged"),
        (lambda file: file.write_bytes(b""), "shard-damaged"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "lfs-pointer"),
    ],
)
def test_a_bad_shard_is_named(tmp_path, damage, code):
    shard = sorted(edited(made("dense-text-fp8"), tmp_path, shards=2).glob("*.safetensors"))[1]
    damage(shard)
    found, message = refusal_of(tmp_path)
    assert found == code and shard.name in message


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"hidden_size": None}, "hidden_size"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "llama3", "rope_theta": 1e7}}, "rope_type"),
        ({"architectures": ["LlamaForCausalLM"], "model_type": "llama"}, "LlamaForCausalLM"),
    ],
)
def test_a_bad_config_is_named(tmp_path, change, words):
    assert words in refusal_of(edited(made("dense-text-fp8"), tmp_path, config=lambda c: c.update(change)))[1]


def test_a_refusal_survives_the_way_back_from_a_worker(tmp_path):
    with pytest.raises(Qwen35Error, match="no such folder") as caught:
        open_checkpoint(tmp_path / "absent")
    assert pickle.loads(pickle.dumps(caught.value)).findings == caught.value.findings


@pytest.mark.parametrize(
    "file", sorted(SHARED.glob("published/*/config.json")), ids=lambda file: file.parent.name
)
def test_published_configs(file):
    raw = json.loads(file.read_text())
    if file.parent.name.endswith(("dflash", "eagle3")):
        assert not names_qwen3_5(raw)
    else:
        config = parse_config(raw, file)
        assert (config.full_attention_interval, config.rope_theta, config.partial_rotary_factor) == (
            4,
            1e7,
            0.25,
        )
