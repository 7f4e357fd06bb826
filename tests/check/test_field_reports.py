"""Failures that people have reported from Qwen3.5 servers, each on a small input of our own."""

import json
import re

import pytest
import torch

from tests.fixtures import edited, expected, made, relative_error
from tests.reference import transformers_logits
from trtllm_qwen35 import open_checkpoint
from trtllm_qwen35.engines.trtllm.installation import transformers_pair
from trtllm_qwen35.hosts.capabilities import capabilities_of
from trtllm_qwen35.hosts.releases import Release

from .support import NATIVE, NOT_THINKING, THINKING, codes, finding, run_check, with_template

MTP = "speculative_config: {decoding_type: MTP, max_draft_len: 3}"


def assert_serves_rightly(folder):
    assert codes(run_check(folder)) == set()
    assert relative_error(transformers_logits(folder)[1], expected(folder)[1]) < 1e-4


@pytest.mark.parametrize(
    ("excluded", "mismatch"),
    [
        (["lm_head", "*linear_attn*", "*self_attn*", "mtp.layers.0*"], False),
        (["lm_head", "*linear_attn*", "*self_attn*", "mtp.layers.0.self_attn.q_proj"], False),
        (["lm_head", "*in_proj_qkvz", "*in_proj_ba", "*out_proj", "*qkv_proj", "*o_proj"], True),
        (["model.language_model.visual.blocks.0.attn.qkv"], True),
    ],
    ids=["misses mtp.fc", "names MTP projections singly", "fused spellings", "renamed vision tower"],
)
def test_an_incomplete_exclude_list_changes_nothing(tmp_path, excluded, mismatch):
    def edit(quant):
        quant["quantization"]["exclude_modules"] = excluded

    folder = edited(made("dense-vlm-nvfp4-mlp"), tmp_path, quant=edit)
    assert_serves_rightly(folder)
    assert ("metadata-mismatch" in codes(run_check(folder), "warning")) == mismatch


def test_a_quantized_in_proj_a_that_the_host_has_no_kernel_for(tmp_path):
    def quantize(tensors):
        for name in [name for name in tensors if re.search(r"in_proj_[ab]\.weight", name)]:
            tensors[name + "_scale"] = torch.tensor(0.01)
            tensors[name] = (tensors[name].float() * 100).to(torch.float8_e4m3fn)

    report = run_check(edited(made("dense-text-fp8"), tmp_path, tensors=quantize))
    assert report.ok and report.figures["kernels"]["Humming FP8"] == ["linear_attn.in_proj_ba"]


def test_an_nvfp4_export_whose_experts_are_bf16(tmp_path):
    folder = edited(
        made("moe-vlm-bf16"), tmp_path, quant=lambda q: q.update(quantization={"quant_algo": "NVFP4"})
    )
    report = run_check(folder)
    assert "4.5 MiB" in finding(report, "experts-unquantized").message  # 4 x 12 x 3 x 128 x 128 x 2 bytes
    assert list(report.figures["bytes_by_format"]) == ["unquantized"]


def test_weight_only_nvfp4_with_a_quantized_head_is_counted_as_it_will_run():
    report = run_check(made("dense-vlm-recipe"))
    assert report.ok and report.figures["kernels"]["Humming NVFP4"] == [
        "mlp.gate_up_proj",
        "mlp.down_proj",
        "lm_head",
    ]
    assert "Humming NVFP4: mlp.gate_up_proj, mlp.down_proj, lm_head" in str(report)


def test_int4_awq_is_refused_with_a_format_to_use():
    assert (
        "FP8_DEFAULT_CFG"
        in finding(run_check(made("dense-text-int4-awq"), gpu="rtxa6000"), "awq-damaged").fix
    )


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("dense-text-fp8", "FP8"),
        ("dense-text-fp8-channel", "per-channel FP8"),
        ("dense-text-fp8-block", "block FP8"),
        ("dense-vlm-nvfp4-mlp", "NVFP4"),
    ],
)
def test_the_variant_is_named(name, variant):
    assert set(run_check(made(name)).figures["bytes_by_format"]) == {variant, "unquantized"}


@pytest.mark.parametrize("parser", ["qwen3", "auto"])
def test_the_json_tool_parser_would_lose_calls(tmp_path, parser):
    report = run_check(with_template(tmp_path, THINKING), tool_parser=parser, trtllm=NATIVE)
    assert (
        codes(report) == {"tool-parser"} and finding(report, "tool-parser").fix == "--tool_parser qwen3_coder"
    )


@pytest.mark.parametrize(
    ("template", "trtllm", "wrong", "right"),
    [
        (THINKING, NATIVE, "qwen3", "nano-v3"),
        (NOT_THINKING, NATIVE, "qwen3_5", "qwen3"),
    ],
)
def test_the_reasoning_parser_follows_the_template(tmp_path, template, trtllm, wrong, right):
    folder = with_template(tmp_path, template)
    report = run_check(folder, f"reasoning_parser: {wrong}", tmp_path, trtllm=trtllm)
    assert codes(report) == {"reasoning-parser"}
    assert finding(report, "reasoning-parser").fix == f"--reasoning_parser {right}"
    assert run_check(folder, trtllm=trtllm, reasoning_parser=right).ok


def test_a_classic_host_needs_no_parser_and_takes_any_that_it_has(tmp_path):
    folder = with_template(tmp_path, THINKING)
    for parsers in ({}, {"reasoning_parser": "qwen3", "tool_parser": "qwen3"}):
        assert not [one for one in run_check(folder, **parsers).findings if one.code.endswith("parser")]
    assert (
        finding(run_check(folder, reasoning_parser="qwen3_5"), "reasoning-parser").fix
        == "remove --reasoning_parser"
    )


@pytest.mark.parametrize(
    "saved", [{"temperature": "0.7"}, {"temperature": -1}, {"top_p": 95}, {"do_sample": "no"}]
)
def test_nonsense_in_the_generation_config_is_refused(tmp_path, saved):
    (edited(made("dense-vlm-bf16"), tmp_path) / "generation_config.json").write_text(json.dumps(saved))
    assert finding(run_check(tmp_path), "config-invalid").fix == f"correct or remove {next(iter(saved))}"


def test_every_files_stop_tokens_count(tmp_path):
    folder = edited(made("dense-vlm-bf16"), tmp_path / "tuned")
    (folder / "generation_config.json").write_text('{"eos_token_id": 256}')
    assert open_checkpoint(folder).stop_token_ids == (256, 258)
    # Now only the chat template knows how a turn ends.
    folder = edited(folder, tmp_path / "base", config=lambda c: c["text_config"].update(eos_token_id=256))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    assert open_checkpoint(folder).stop_token_ids == (256, 258)


@pytest.mark.parametrize(
    ("trtllm", "transformers", "outcome"),
    [
        ("1.2.1", "4.57.3", None),
        ("1.2.0rc1", "4.56.0", None),
        ("1.2.1", "4.56.0", ("error", "pip install transformers==4.57.3")),
        ("1.3.0rc8", "5.3.0", ("note", "pip install transformers==4.57.3")),
        ("1.3.0rc12", "5.3.0", ("warning", "pip install transformers==4.57.3")),
        ("1.3.0rc22", "4.57.3", ("error", "pip install transformers==5.5.4")),
        ("1.3.0rc22", "5.5.4", None),
    ],
)
def test_the_host_and_transformers_pair(trtllm, transformers, outcome):
    found = [
        (f.severity, f.fix) for f in transformers_pair(capabilities_of(Release.parse(trtllm)), transformers)
    ]
    assert found == [outcome] * bool(outcome)


@pytest.mark.parametrize(
    "names",
    [
        {"architectures": ["Qwen3_5ForConditionalGeneration"]},
        {"model_type": "qwen3_5_moe"},
        {"architectures": None},
    ],
)
def test_names_are_hints_and_a_text_save_needs_no_edit(tmp_path, names):
    folder = edited(made("dense-text-fp8"), tmp_path, config=lambda c: c.update(names))
    assert_serves_rightly(folder)
    assert run_check(folder).figures["architecture"] == "Qwen3_5ForCausalLM"


def test_stacked_experts_beside_single_ones(tmp_path):
    def split_one_layer(tensors):
        stem = "model.language_model.layers.1.mlp.experts"
        for i, (gate_up, down) in enumerate(
            zip(tensors.pop(f"{stem}.gate_up_proj"), tensors.pop(f"{stem}.down_proj"), strict=True)
        ):
            for part, weight in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
                tensors[f"{stem}.{i}.{part}_proj.weight"] = weight.clone()

    assert_serves_rightly(edited(made("moe-vlm-bf16"), tmp_path, tensors=split_one_layer))


def test_a_lora_adapter_is_explained_and_never_ignored(tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "Qwen/Qwen3.5-9B"}))
    assert "--base Qwen/Qwen3.5-9B" in finding(run_check(tmp_path), "lora-adapter").fix
    assert codes(run_check(made("dense-text-fp8"), "lora_config: {lora_dir: [x]}", tmp_path)) == {
        "lora-unsupported"
    }


@pytest.mark.parametrize(
    ("name", "gpu", "need"),
    [("moe-text-nvfp4", "h20", "Blackwell"), ("dense-text-fp8", "a100", "Ada or later")],
)
def test_a_format_that_the_gpu_lacks(monkeypatch, name, gpu, need):
    packed = run_check(made(name), gpu=gpu)
    assert "format-needs-gpu" not in str(packed) and packed.figures["dequantized"] == []
    monkeypatch.setenv("TRTLLM_QWEN35_HUMMING", "0")
    found = finding(run_check(made(name), gpu=gpu), "format-needs-gpu")
    assert need in found.message and found.severity == "warning"  # we dequantize it
    assert not run_check(made(name), gpu=gpu, trtllm="1.3.0rc14").ok


@pytest.mark.parametrize("gpu", ["t4", "v100"])
def test_volta_and_turing_are_refused_with_the_oldest_gpu_that_works(gpu):
    found = finding(run_check(made("dense-vlm-bf16"), gpu=gpu, backend="pytorch"), "gpu-unsupported")
    assert found.severity == "error" and "Ampere" in found.message


def test_absent_mtp_matters_only_to_speculation(tmp_path):
    def drop(tensors):
        for name in [name for name in tensors if name.startswith("mtp.")]:
            del tensors[name]

    folder = edited(made("dense-vlm-bf16"), tmp_path / "model", tensors=drop)
    assert finding(run_check(folder, trtllm=NATIVE), "mtp-missing").severity == "note"
    assert codes(run_check(folder, MTP, tmp_path, trtllm=NATIVE)) == {"mtp-missing"}
    assert run_check(made("dense-vlm-bf16"), MTP, tmp_path, trtllm=NATIVE).ok
    too_old = run_check(made("dense-vlm-bf16"), MTP, tmp_path, trtllm="1.3.0rc15")
    assert codes(too_old) == {"speculation-unsupported"}


def test_kv_scales_in_either_spelling_or_none_are_reported(tmp_path):
    def respell(tensors):
        for name in [name for name in tensors if name.endswith(("k_scale", "v_scale"))]:
            tensors[re.sub(r"[kv]_proj\.", "", name)] = tensors.pop(name)

    for folder in (made("dense-vlm-nvfp4-kv"), edited(made("dense-vlm-nvfp4-kv"), tmp_path, tensors=respell)):
        assert "the stored scales" in finding(run_check(folder, gpu="h100"), "kv-cache").message
    found = finding(run_check(made("dense-vlm-recipe"), gpu="h100"), "kv-cache")
    assert found.severity == "note"
    assert "FP8, as hf_quant_config.json asks, with a scale of 1, as the checkpoint has none" in found.message


def test_a_parallel_size_that_cuts_blocks_or_heads(tmp_path, monkeypatch):
    def narrow_config(config):
        config["intermediate_size"] = 128

    def narrow(tensors):
        for name, tensor in tensors.items():
            if ".mlp." in name:
                axis = (1 if name.endswith("weight") else 2) if "down_proj" in name else 0
                tensors[name] = tensor.chunk(2, axis)[0].contiguous()

    folder = edited(made("dense-text-fp8-block"), tmp_path, narrow_config, narrow)
    assert "parallel-blocks" not in str(
        run_check(folder, gpu="h100", tp_size=2)
    )  # Humming repeats the scales
    monkeypatch.setenv("TRTLLM_QWEN35_HUMMING", "0")
    for trtllm, severity in (("1.2.1", "warning"), (NATIVE, "error")):
        found = finding(run_check(folder, gpu="h100", tp_size=2, trtllm=trtllm), "parallel-blocks")
        assert (found.severity, found.fix) == (
            severity,
            "--tp_size 1",
        ) and "mlp.down_proj" in found.message
        fix = finding(run_check(folder, tp_size=3, trtllm=trtllm), "parallel-size").fix
        assert fix.endswith("--tp_size 1")


@pytest.mark.parametrize(
    ("trtllm", "policy", "severity", "words"),
    [
        ("1.3.0rc12", "", "warning", "enable_block_reuse: false"),
        (NATIVE, "", "warning", "periodic_snapshot_interval"),
        (NATIVE, ", mamba_state_config: {periodic_snapshot_interval: 1024}", "note", "steps of 1024 tokens"),
    ],
)
def test_prefix_reuse_needs_snapshots(tmp_path, trtllm, policy, severity, words):
    options = f"kv_cache_config: {{enable_block_reuse: true{policy}}}"
    found = finding(run_check(made("dense-vlm-bf16"), options, tmp_path, trtllm=trtllm), "block-reuse")
    assert found.severity == severity and words in str(found)


def test_a_template_that_asks_for_json_calls_and_writes_past_ones_as_xml(tmp_path):
    template = (
        """{% if tools %}Reply <tool_call>{"name": NAME, "arguments": {}}</tool_call>{% endif %}"""
        "{% for m in messages %}{{ m.content }}{% if m.tool_calls %}<function=past>{% endif %}{% endfor %}"
    )
    folder = with_template(tmp_path, template)
    assert run_check(folder, tool_parser="qwen3", trtllm=NATIVE).ok
    assert not run_check(folder, tool_parser="qwen3_coder", trtllm=NATIVE).ok


@pytest.mark.parametrize(
    ("options", "code", "fix"),
    [
        ("cache_transceiver_config: {backend: DEFAULT}", "disaggregation-unsupported", "remove cache_trans"),
        ("torch_compile_config: {enable_fullgraph: true}", "compile-unsupported", "remove torch_compile"),
        ("max_batch_size: 40000\nmax_num_tokens: 40000", "option-invalid", "max_batch_size: "),
    ],
)
def test_what_a_classic_host_would_fail_on(tmp_path, options, code, fix):
    report = run_check(made("dense-vlm-bf16"), options, tmp_path, gpu="b200")
    assert codes(report) == {code} and finding(report, code).fix.startswith(fix)
    assert code not in codes(run_check(made("dense-vlm-bf16"), options, tmp_path, gpu="b200", trtllm=NATIVE))


def test_query_scales_and_cache_offsets_are_left_out(tmp_path):
    def add(tensors):
        for leaf in ("q_scale", "k_proj.k_bias", "v_proj.v_bias"):
            tensors[f"model.layers.3.self_attn.{leaf}"] = torch.tensor(1.0)

    assert_serves_rightly(edited(made("dense-text-fp8"), tmp_path, tensors=add))


def test_a_large_image_gets_room_beside_the_kv_cache(tmp_path, monkeypatch):
    options = "kv_cache_config: {free_gpu_memory_fraction: 0.99}\nmax_batch_size: 2"
    folder = edited(made("dense-vlm-bf16"), tmp_path / "model")
    (folder / "processor_config.json").unlink(missing_ok=True)
    (folder / "preprocessor_config.json").write_text(json.dumps({"max_pixels": 1 << 24}))
    assert "memory-headroom" not in str(run_check(folder, options, tmp_path, gpu="sm120:4GiB"))
    monkeypatch.setenv("TRTLLM_QWEN35_VISION", "1")
    report = run_check(folder, options, tmp_path, gpu="sm120:4GiB")
    assert "the largest image" in finding(report, "memory-headroom").message
