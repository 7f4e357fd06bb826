"""Merging a LoRA adapter, against PEFT."""

import dataclasses
import json
import shlex

import pytest
import torch
import transformers
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

from tests.convert.adapters import in_float32, merge
from tests.convert.helpers import convert, logits_of, read
from tests.fixtures import edited, expected, made, read_tensors
from trtllm_qwen35 import check, open_checkpoint
from trtllm_qwen35.checkpoint.adapter.settings import KNOWN_KEYS
from trtllm_qwen35.cli import main

if transformers.__version__.startswith("4."):
    pytest.skip("the adapters are made with Transformers 5", allow_module_level=True)

import peft

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ATTENTION = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj", "q_proj", "v_proj"]


def trained(base, out, text_only=False, dtype=torch.float32, prepare=None, **settings):
    """Saves an adapter with random values, and returns PEFT's model."""
    torch.manual_seed(0)
    auto = transformers.AutoModelForCausalLM if text_only else transformers.AutoModelForImageTextToText
    model = auto.from_pretrained(base, dtype=dtype)
    if prepare:
        prepare(model)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(out)
    return model.eval()


@torch.no_grad()
def assert_computes(model, adapter, base, out):
    result = merge(adapter, out, base)
    assert result.exit_code == 0, result.output
    ids, _ = expected(base)
    right, before = model.float()(input_ids=ids).logits, logits_of(base, ids)
    assert (right[..., : before.shape[-1]] - before).abs().max() > 0.05
    assert (logits_of(out, ids) - right).abs().max() < 1e-3


PATTERNS = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"layers\.1\..*out_proj": 20, "v_proj": 1}}


@pytest.mark.parametrize(
    ("name", "text_only", "settings"),
    [
        ("dense-vlm-bf16", False, {"target_modules": "all-linear"}),
        ("dense-vlm-bf16", True, {"target_modules": ATTENTION, **PATTERNS}),
        ("dense-vlm-bf16", False, {"target_modules": ATTENTION, "use_rslora": True, **PATTERNS}),
        ("dense-vlm-bf16", True, {"target_modules": "all-linear", "use_dora": True}),
        ("dense-vlm-bf16", False, {"target_modules": ["embed_tokens", "lm_head"]}),
        ("dense-vlm-bf16", True, {"target_modules": ATTENTION, "modules_to_save": ["lm_head", "norm"]}),
        ("moe-vlm-bf16", False, {"target_modules": ATTENTION, "target_parameters": EXPERTS}),
        ("moe-vlm-bf16", True, {"target_modules": [], "target_parameters": EXPERTS[1:], "use_rslora": True}),
        ("moe-vlm-bf16", True, {"target_modules": [], "target_parameters": [*EXPERTS, "mlp.gate.weight"],
                                "alpha_pattern": {"experts.down_proj": 20}}),
        ("moe-vlm-bf16", False, {"target_modules": ["o_proj"], "modules_to_save": ["mlp", "embed_tokens"]}),
    ],
)  # fmt: skip
def test_logits_are_those_of_pefts_own_merge(tmp_path, name, text_only, settings):
    base = in_float32(name, tmp_path / "base")
    model = trained(base, tmp_path / "adapter", text_only, **settings)
    assert_computes(model.merge_and_unload(), tmp_path / "adapter", base, tmp_path / "out")


def test_every_key_of_peft_is_known():
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} <= KNOWN_KEYS


@pytest.mark.parametrize(
    "settings",
    [
        {"velora_config": {"num_groups": 4}},
        {"monteclora_config": peft.MontecloraConfig()},
        {"init_lora_weights": "mica"},
    ],
    ids=["VeLoRA", "MonteCLoRA", "MiCA"],
)
def test_variants_that_differ_only_in_training(tmp_path, settings):
    base = in_float32("dense-vlm-bf16", tmp_path / "base")
    model = trained(base, tmp_path / "adapter", target_modules=ATTENTION, **settings)
    assert_computes(model.merge_and_unload(), tmp_path / "adapter", base, tmp_path / "out")


def test_a_bf16_base_is_rounded_as_peft_rounds_it(tmp_path):
    base = made("dense-vlm-bf16")
    model = trained(
        base, tmp_path / "adapter", dtype=torch.bfloat16, target_modules=ATTENTION
    ).merge_and_unload()
    assert merge(tmp_path / "adapter", tmp_path / "out", base).exit_code == 0
    written = read_tensors(tmp_path / "out")
    for name, weight in model.state_dict().items():
        assert (written[name] != weight).float().mean() < 1e-3, name


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens"]},
        {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
)
def test_tied_embeddings_compute_what_was_trained(tmp_path, settings):
    base = in_float32("dense-vlm-bf16", tmp_path / "base", tie_word_embeddings=True)
    assert_computes(
        trained(base, tmp_path / "adapter", **settings), tmp_path / "adapter", base, tmp_path / "out"
    )


def test_added_tokens_and_the_adapters_own_template(tmp_path):
    base, adapter = in_float32("dense-vlm-bf16", tmp_path / "base"), tmp_path / "adapter"
    size = open_checkpoint(base).config.vocab_size + 8
    settings = {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens", "lm_head"]}
    model = trained(base, adapter, prepare=lambda model: model.resize_token_embeddings(size), **settings)
    (adapter / "chat_template.jinja").write_text("{{ messages }}")
    assert_computes(model, adapter, base, tmp_path / "out")
    assert read(tmp_path / "out")["text_config"]["vocab_size"] == size
    assert (tmp_path / "out" / "chat_template.jinja").read_text() == "{{ messages }}"


@pytest.fixture
def adapter(tmp_path):
    trained(made("dense-vlm-bf16"), tmp_path / "my adapter", target_modules=["up_proj"])
    return tmp_path / "my adapter"


def test_check_gives_a_command_that_works(adapter):
    (finding,) = check(adapter).findings
    words = shlex.split(finding.fix.partition("trtllm-qwen35 ")[2])
    assert finding.code == "lora-adapter" and CliRunner().invoke(main, words).exit_code == 0
    assert check(words[2], strict=True).ok


def test_an_adapter_beside_full_weights_gets_a_warning(adapter):
    report = check(edited(made("dense-vlm-bf16"), adapter))
    assert report.ok and "warning[lora-adapter]" in str(report)


def test_a_quantized_base_must_be_decoded(adapter, tmp_path):
    base = made("dense-vlm-nvfp4-mlp")
    assert "add --to bf16" in merge(adapter, tmp_path / "out", base).output
    assert merge(adapter, tmp_path / "out", base, "--to", "bf16").exit_code == 0
    decoded = convert(base, tmp_path / "decoded", "bfloat16")
    assert merge(adapter, tmp_path / "right", decoded).exit_code == 0
    name = "model.language_model.layers.0.mlp.up_proj.weight"
    torch.testing.assert_close(
        *(read_tensors(tmp_path / o)[name] for o in ("out", "right")), atol=2e-3, rtol=0.01
    )


@pytest.mark.parametrize(
    ("settings", "edit", "base", "words"),
    [
        ({"peft_type": "IA3"}, None, "dense-vlm-bf16", "peft_type"),
        ({"init_lora_weights": "pissa_niter_4"}, None, "dense-vlm-bf16", "pissa"),
        ({"alpha_pattern": {"(": 1}}, None, "dense-vlm-bf16", "can't be matched"),
        ({}, None, "moe-vlm-bf16", "the base has no model.layers.0.mlp.up_proj"),
        ({}, lambda tensors: tensors.popitem(), "dense-vlm-bf16", "lacks lora_A or lora_B"),
        ({}, lambda tensors: tensors[max(tensors)].div_(0), "dense-vlm-bf16", "not finite"),
        ({}, lambda tensors: tensors.update({"score.weight": torch.ones(2)}), "dense-vlm-bf16", "score"),
    ],
)
def test_what_cannot_be_merged_is_refused(adapter, tmp_path, settings, edit, base, words):
    (adapter / "adapter_config.json").write_text(json.dumps(read(adapter, "adapter_config.json") | settings))
    tensors = {
        name: tensor.clone() for name, tensor in load_file(adapter / "adapter_model.safetensors").items()
    }
    if edit:
        edit(tensors)
    save_file(tensors, adapter / "adapter_model.safetensors")
    result = merge(adapter, tmp_path / "out", made(base))
    assert result.exit_code == 1 and "adapter-invalid" in result.output and words in result.output
    assert not (tmp_path / "out").exists()
