"""What `convert` writes."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors import safe_open

from tests.fixtures import NAMES, SHARED_NAMES, edited, expected, made, read_tensors, relative_error, shared
from trtllm_qwen35 import Qwen35Error, open_checkpoint
from trtllm_qwen35.commands.convert import computing, shards

from .helpers import assert_rounded_to_bf16, contents, convert, drop, largest_error, logits_of, read, rename

QUICK = ("dense-vlm-recipe", "dense-text-nvfp4-tied", "dense-text-int4-awq", "moe-vlm-bf16", "moe-text-fp8")
EVERY = [
    *(pytest.param(made, n, id=n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in NAMES),
    *(pytest.param(shared, n, id=f"shared-{n}", marks=pytest.mark.slow) for n in SHARED_NAMES),
]
needs_qwen3_5 = pytest.mark.skipif(not hasattr(transformers, "Qwen3_5ForCausalLM"), reason="Transformers 4")


def messy(source, dest):
    """Wrapped and tripled prefixes, scales apart from their weights, wrong names and stale metadata."""

    def tensors(tensors):
        rename("model.", "_orig_mod.model.language_model.language_model.")(tensors)
        tensors["model.layers.3.self_attn.rotary_emb.inv_freq"] = torch.ones(8)

    def config(config):
        text = config.get("text_config", config)
        config.update(architectures=["Qwen3_5MoeForConditionalGeneration"], model_type="qwen3_5_text")
        config.pop("quantization_config", None)
        rope = text.pop("rope_parameters")
        text.update(
            rope_theta=rope.pop("rope_theta"), rope_scaling=rope, dtype="float32", mtp_num_hidden_layers=3
        )

    def quant(content):
        content["quantization"].update(exclude_modules=["*mlp*"], quantized_layers={})

    return edited(
        source, dest, config, tensors, quant if (source / "hf_quant_config.json").exists() else None, 3
    )


@pytest.mark.parametrize("tidy", [True, False], ids=["as-saved", "messy"])
@pytest.mark.parametrize(("find", "name"), EVERY)
def test_lossless_keeps_the_logits_and_is_idempotent(tmp_path, find, name, tidy):
    source = find(name) if tidy else messy(find(name), tmp_path / "messy")
    before = contents(source)
    out = convert(source, tmp_path / "out")
    assert largest_error(out, source) < 1e-4
    assert open_checkpoint(out).findings == ()
    assert contents(convert(out, tmp_path / "again")) == contents(out)
    assert contents(source) == before


@pytest.mark.parametrize("name", ["dense-vlm-nvfp4-kv", "dense-text-fp8-block", "moe-vlm-recipe"])
def test_a_messy_form_gets_the_exporters_own_tensors_back(tmp_path, name):
    out = convert(messy(made(name), tmp_path / "messy"), tmp_path / "out")
    wanted, written = read_tensors(made(name)), read_tensors(out)
    if name.startswith("moe"):  # the exporter leaves the MTP head as it found it
        assert any(key.startswith("mtp.") for key in wanted)
    assert written.keys() == wanted.keys()
    for key, tensor in wanted.items():
        assert (written[key].dtype, written[key].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(written[key].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8))
    config, saved = read(out), read(made(name))
    for key in ("architectures", "model_type", "dtype"):
        assert config[key] == saved[key]
    text, saved_text = config.get("text_config", config), saved.get("text_config", saved)
    assert text["rope_parameters"] == saved_text["rope_parameters"]
    assert text["mtp_num_hidden_layers"] == saved_text.get("mtp_num_hidden_layers", 0)


@pytest.mark.parametrize(
    "name",
    [
        "dense-vlm-nvfp4-kv",
        "dense-text-fp8",
        "dense-text-fp8-channel",
        "dense-text-fp8-block",
        "moe-vlm-recipe",
    ],
)
def test_metadata_is_what_modelopt_writes(tmp_path, name):
    out = convert(made(name), tmp_path / "out")

    def comparable(folder):
        separate, inline = read(folder, "hf_quant_config.json"), read(folder)["quantization_config"]
        del separate["quantization"]["exclude_modules"], inline["ignore"]
        groups = (
            group | {"targets": sorted(group["targets"])} for group in inline.pop("config_groups").values()
        )
        return separate, inline, sorted(json.dumps(group, sort_keys=True) for group in groups)

    assert comparable(out) == comparable(made(name))


@needs_qwen3_5
@pytest.mark.parametrize(("find", "name"), EVERY)
def test_stock_transformers_loads_bf16_output(tmp_path, monkeypatch, find, name):
    monkeypatch.setenv("TRTLLM_QWEN35_FORCE", "1")
    out = convert(messy(find(name), tmp_path / "messy"), tmp_path / "out", "bfloat16")
    # This package registers nothing with Transformers.
    model_class = getattr(transformers, read(out)["architectures"][0])
    model, report = model_class.from_pretrained(out, output_loading_info=True)
    assert not any(report.values()), report
    assert model.dtype == torch.bfloat16
    assert {tensor.dtype for tensor in read_tensors(out).values()} == {torch.bfloat16}
    assert "quantization_config" not in read(out) and not (out / "hf_quant_config.json").exists()
    ids, logits = expected(find(name))
    with torch.no_grad():
        assert_rounded_to_bf16(model.float()(ids).logits, logits, "moe" in name)


def test_fp16_is_closer_and_checks_for_overflow(tmp_path, monkeypatch):
    monkeypatch.setattr(computing, "_RUN_ELEMENTS", 1000)  # several runs for each tensor
    source = made("dense-vlm-recipe")
    out = convert(source, tmp_path / "out", "float16")
    ids, logits = expected(source)
    assert relative_error(logits_of(out, ids), logits) < 1e-3
    assert read(out)["dtype"] == read(out)["text_config"]["dtype"] == "float16"
    for index, key in enumerate(["lm_head.weight_scale_2", "model.language_model.embed_tokens.weight"]):
        huge = edited(source, tmp_path / f"huge{index}", tensors=lambda t, key=key: t[key].mul_(1e7))
        with pytest.raises(Qwen35Error, match=r"(?s)float16-overflow.*--to bf16"):
            convert(huge, tmp_path / "refused", "float16")
    assert sorted(os.listdir(tmp_path)) == ["huge0", "huge1", "out"]


def test_float32_state_parameters_are_not_rounded(tmp_path):
    key = "model.layers.0.linear_attn.A_log"
    source = edited(
        made("dense-text-fp8"), tmp_path / "in", tensors=lambda t: t.update({key: t[key].float() / 3})
    )
    assert torch.equal(
        read_tensors(convert(source, tmp_path / "out", "bfloat16"))[key], read_tensors(source)[key]
    )


def test_text_only_drops_vision_and_mtp_and_says_so(cli, tmp_path):
    source, out = made("dense-vlm-nvfp4-mlp"), tmp_path / "out"
    result = cli("convert", source, out, "--text-only")
    assert (
        result.exit_code == 0 and "left out: visual." in result.output and "left out: mtp." in result.output
    )
    assert "100%" in result.stderr
    assert {name.split(".")[1] for name in read_tensors(out)} == {"layers", "embed_tokens", "norm", "weight"}
    config = read(out)
    assert (config["architectures"], config["model_type"]) == (["Qwen3_5ForCausalLM"], "qwen3_5_text")
    assert config["mtp_num_hidden_layers"] == 0
    assert largest_error(out, source) < 1e-4


def test_a_config_whose_vision_weights_are_gone_becomes_a_text_config_and_keeps_mtp(tmp_path):
    source = edited(made("dense-vlm-bf16"), tmp_path / "in", tensors=drop("visual."))
    out = convert(source, tmp_path / "out")
    assert "vision_config" not in read(out) and read(out)["mtp_num_hidden_layers"] == 1
    assert open_checkpoint(out).has_mtp and largest_error(out, source) < 1e-4


def test_a_quantized_mtp_head_is_kept_or_decoded_with_the_rest(tmp_path):
    def add_mtp(tensors):
        tensors.update(
            {n.replace("model.layers.3", "mtp.layers.0"): t for n, t in tensors.items() if "layers.3" in n}
        )

    source = edited(made("dense-text-nvfp4-tied"), tmp_path / "in", tensors=add_mtp)
    excluded = read(convert(source, tmp_path / "kept"), "hf_quant_config.json")["quantization"][
        "exclude_modules"
    ]
    assert not [name for name in excluded if name.startswith("mtp")]
    decoded = read_tensors(convert(source, tmp_path / "decoded", "bfloat16"))
    assert torch.equal(
        *(decoded[f"{layer}.mlp.down_proj.weight"] for layer in ("mtp.layers.0", "model.layers.3"))
    )
    assert not [name for name in decoded if "scale" in name]


def test_the_tokenizer_loads_in_this_transformers_and_turns_end(tmp_path):
    source = edited(made("dense-text-fp8"), tmp_path / "in", config=lambda c: c.update(eos_token_id=256))
    (source / "generation_config.json").write_text('{"eos_token_id": 256, "temperature": 0.6}')
    (source / "LICENSE").write_text("terms")
    (source / "pytorch_model.bin").write_text("stale")
    out = convert(source, tmp_path / "out")
    tokenizer, reply = transformers.AutoTokenizer.from_pretrained(out), read(source, "oracle/reply.json")
    prompt = tokenizer.apply_chat_template(reply["messages"], add_generation_prompt=True, return_dict=True)
    assert prompt["input_ids"] == reply["prompt_ids"] and "token_type_ids" not in prompt
    assert "<|image_pad|>" in tokenizer.all_special_tokens
    assert read(out, "generation_config.json") == {"eos_token_id": [258, 256], "temperature": 0.6}
    assert (out / "LICENSE").read_text() == "terms" and not (out / "pytorch_model.bin").exists()


def test_large_outputs_are_sharded_with_each_module_in_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 100_000)
    source = made("dense-vlm-nvfp4-kv")
    out = convert(source, tmp_path / "out")
    index = read(out, "model.safetensors.index.json")
    assert len(set(index["weight_map"].values())) > 5
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in read_tensors(source).values())
    for name, file in index["weight_map"].items():
        with safe_open(out / file, "pt") as shard:
            held = shard.keys()
        assert name in held and (not name.endswith("weight_scale") or name.removesuffix("_scale") in held)
    assert largest_error(out, source) < 1e-4


def test_a_gpu_gets_decoded_only_what_it_has_no_kernel_for(tmp_path, monkeypatch):
    source = made("dense-vlm-mixed")
    same = contents(convert(source, tmp_path / "same"))
    linked = same | {"model.safetensors": contents(source)["model.safetensors"]}
    assert contents(convert(source, tmp_path / "packed", gpu="h100")) == linked
    monkeypatch.setenv("TRTLLM_QWEN35_HUMMING", "0")
    out = convert(source, tmp_path / "out", gpu="h100")
    assert {tensor.dtype for tensor in read_tensors(out).values()} == {
        torch.bfloat16,
        torch.float8_e4m3fn,
        torch.float32,
    }
    assert open_checkpoint(out).findings == ()
    ids, logits = expected(source)
    assert relative_error(logits_of(out, ids), logits) < 0.005
    assert contents(convert(source, tmp_path / "v100", gpu="v100")) == same


def test_a_damaged_awq_export_stays_marked_and_is_not_laundered(cli, tmp_path):
    source = made("dense-text-nvfp4-awq")
    assert "warning[awq-damaged]" in cli("convert", source, tmp_path / "copy").output
    assert "error[awq-damaged]" in cli("check", tmp_path / "copy").output
    refused = cli("convert", source, tmp_path / "decoded", "--to", "bf16")
    assert refused.exit_code == 1 and "error[awq-damaged]" in refused.output


def test_a_lossless_conversion_does_not_wait_for_torch(tmp_path):
    code = "import sys; from trtllm_qwen35.cli import main; main(standalone_mode=False)"
    code += "; assert 'torch' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", code, "convert", made("moe-vlm-recipe"), tmp_path / "out"], check=True
    )
