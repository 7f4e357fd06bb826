"""An FP8 KV cache is used only where the host's attention can read it."""

import shutil

import pytest
import yaml

from tests.check.support import recipe_text
from tests.cli.conftest import cli
from tests.convert.helpers import largest_error
from tests.fixtures import edited, made
from trtllm_qwen35 import open_checkpoint
from trtllm_qwen35.engines.requests import ServingRequest

from .support import CLASSIC, NATIVE, codes, finding, run_check

__all__ = ["cli"]
DECLARES_FP8, DECLARES_NOTHING = "dense-vlm-recipe", "dense-vlm-bf16"
CHUNKED = "enable_chunked_prefill: true\n"
NO_REUSE = "kv_cache_config: {enable_block_reuse: false}\n"
ASKS = "kv_cache_config: {dtype: fp8}\n"


def kv_dtype(report):
    return report.figures["memory"]["kv_dtype"]


@pytest.mark.parametrize(
    ("gpu", "whole_prompts", "chunks"),
    [
        ("a100", "bfloat16", "bfloat16"),
        ("rtx3090", "bfloat16", "bfloat16"),
        ("l40s", "fp8", "bfloat16"),
        ("h100", "fp8", "fp8"),
        ("b200", "fp8", "fp8"),
        ("b300", "fp8", "fp8"),
        ("rtx5090", "fp8", "bfloat16"),
        ("dgxspark", "fp8", "bfloat16"),
    ],
)
def test_a_classic_host_takes_16_bits_and_says_so(tmp_path, gpu, whole_prompts, chunks):
    for options, expected in ((NO_REUSE, whole_prompts), (CHUNKED, chunks), ("{}", chunks)):
        report = run_check(made(DECLARES_FP8), options, tmp_path, gpu=gpu)
        assert report.ok and kv_dtype(report) == expected
        assert ("no attention kernel" in finding(report, "kv-cache").message) == (expected != "fp8")


def test_overriding_the_users_own_choice_is_a_warning(tmp_path):
    report = run_check(made(DECLARES_NOTHING), CHUNKED + ASKS, tmp_path)
    assert kv_dtype(report) == "bfloat16" and "kv-cache" in codes(report, "warning")
    assert finding(report, "kv-cache").fix.endswith("{enable_block_reuse: false}, and max_seq_len: 8192")


def test_other_attention_kernels_keep_fp8(tmp_path):
    assert kv_dtype(run_check(made(DECLARES_FP8), CHUNKED, tmp_path, backend="_autodeploy")) == "fp8"
    assert kv_dtype(run_check(made(DECLARES_FP8), CHUNKED + "attn_backend: FLASHINFER", tmp_path)) == "fp8"


def test_fp8_is_not_advised_where_it_cannot_work(tmp_path):
    def fix(options):
        long = f"max_seq_len: 1200000\n{options}"
        return finding(
            run_check(made(DECLARES_NOTHING), long, tmp_path, gpu="sm120:2GiB"), "context-too-long"
        ).fix

    assert "fp8" in fix(NO_REUSE) and "fp8" not in fix(CHUNKED)


@pytest.mark.parametrize(
    "options",
    [CHUNKED, "kv_cache_config: {enable_block_reuse: true}", "speculative_config: {decoding_type: MTP}"],
)
def test_a_native_host_gets_a_16_bit_cache_in_place_of_the_pair(tmp_path, options):
    assert kv_dtype(run_check(made(DECLARES_FP8), options, tmp_path, trtllm=NATIVE, gpu="b200")) == "fp8"
    report = run_check(made(DECLARES_FP8), options, tmp_path, trtllm=NATIVE)
    assert report.ok and kv_dtype(report) == "bfloat16"


@pytest.mark.parametrize("shards", [1, 3])
def test_convert_links_the_weights_where_only_metadata_changes(cli, tmp_path, shards):
    source, out = edited(made(DECLARES_FP8), tmp_path / "source", shards=shards), tmp_path / "out"
    assert "hard links" in cli("convert", source, out, "--trtllm", "latest", "--gpu", "rtx5090").output
    weights = list(out.glob("*.safetensors"))
    assert len(weights) == shards and all(file.samefile(source / file.name) for file in weights)
    shutil.rmtree(source)
    assert not open_checkpoint(out).metadata.kv_cache and largest_error(out, made(DECLARES_FP8)) < 1e-4


@pytest.mark.parametrize(
    ("options", "trtllm"),
    [("dtype: float16\n" + CHUNKED, CLASSIC), ("speculative_config: {decoding_type: MTP}", "1.3.0rc3")],
)
def test_hoppers_missing_fp8_kernels(tmp_path, options, trtllm):
    assert kv_dtype(run_check(made(DECLARES_FP8), options, tmp_path, gpu="h100", trtllm=trtllm)) != "fp8"


def test_a_native_host_that_is_asked_for_fp8(tmp_path):
    report = run_check(made(DECLARES_NOTHING), CHUNKED + ASKS, tmp_path, trtllm=NATIVE)
    assert finding(report, "kv-cache-unsupported").fix.startswith("remove kv_cache_config.dtype")


@pytest.mark.parametrize(
    ("trtllm", "gpu", "chunks", "kv"),
    [
        (CLASSIC, "rtx5090", True, "bfloat16"),
        (NATIVE, "rtx5090", True, "bfloat16"),
        (NATIVE, "b200", True, "fp8"),
    ],
)
def test_a_recipe_avoids_the_pair(tmp_path, trtllm, gpu, chunks, kv):
    recipe = recipe_text(ServingRequest(made(DECLARES_FP8), gpu=gpu, trtllm=trtllm))
    report = run_check(made(DECLARES_FP8), recipe, tmp_path, gpu=gpu, trtllm=trtllm)
    assert report.ok and codes(report, "warning") <= {"w4a4"}
    assert kv_dtype(report) == kv and yaml.safe_load(recipe)["enable_chunked_prefill"] == chunks


def test_the_embedded_engine_never_quantizes_its_cache():
    report = run_check(made(DECLARES_FP8), backend="transformers")
    assert kv_dtype(report) == "bfloat16" and "a token in bfloat16" in str(report)


def test_stored_scales_are_counted_beside_rope_frequencies(tmp_path):
    def add(tensors):
        layers = "model.language_model.layers"
        tensors[f"{layers}.0.rotary_emb.inv_freq"] = tensors[f"{layers}.0.input_layernorm.weight"].clone()
        for name in ("k", "v"):
            tensors[f"{layers}.3.self_attn.{name}_proj.{name}_scale"] = tensors[
                f"{layers}.0.linear_attn.A_log"
            ][0].clone()

    report = run_check(edited(made(DECLARES_FP8), tmp_path, tensors=add), gpu="h100")
    assert "the stored scales" in finding(report, "kv-cache").message
