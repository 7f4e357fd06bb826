"""Defaults and option values that would otherwise give a wrong or a failed server."""

import pytest
import yaml

from tests.fixtures import edited, made
from trtllm_qwen35.engines.requests import Goal, ServingRequest

from .support import CLASSIC, codes, finding, recipe_text, run_check, skeletons

MODEL, TWENTY_SEVEN_B = "dense-vlm-recipe", "nvidia-Qwen3.6-27B-NVFP4"
ENGINES = [("pytorch", CLASSIC), ("_autodeploy", CLASSIC), ("_autodeploy", "1.3.0rc6"), ("pytorch", "latest")]


def state_of(report):
    return dict(report.summary)["state"].partition(" in ")[2].partition(";")[0]


@pytest.mark.parametrize(("backend", "trtllm"), [*ENGINES, ("transformers", CLASSIC), ("llama.cpp", CLASSIC)])
def test_the_state_is_float32_where_the_config_is_silent(backend, trtllm):
    assert state_of(run_check(made(MODEL), backend=backend, trtllm=trtllm)) == "float32"


@pytest.mark.parametrize(("backend", "trtllm"), ENGINES)
def test_the_checkpoint_and_then_the_user_choose_the_state(tmp_path, backend, trtllm):
    target = {"backend": backend, "trtllm": trtllm}
    recipe = yaml.safe_load(recipe_text(ServingRequest(made(MODEL), gpu="rtx5090", **target)))
    assert recipe["kv_cache_config"]["mamba_ssm_cache_dtype"] == "float32"
    folder = edited(
        made(MODEL), tmp_path / "m", lambda c: c["text_config"].update(mamba_ssm_dtype="bfloat16")
    )
    assert state_of(run_check(folder, **target)) == "bfloat16"
    assert (
        state_of(run_check(folder, "kv_cache_config: {mamba_ssm_cache_dtype: float16}", tmp_path, **target))
        == "float16"
    )


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("attn_backend: flashinfer", "attn_backend: FLASHINFER"),
        ("attn_backend: FLASH_INFER", "attn_backend: FLASHINFER"),
        ("attn_backend: trtllm-gen", "attn_backend: TRTLLM"),
        ("attn_backend: xyz", "remove attn_backend"),
        ("moe_config: {backend: CUTLAS}", "moe_config: {backend: CUTLASS}"),
        ("guided_decoding_backend: XGrammar", "guided_decoding_backend: xgrammar"),
        (
            "kv_cache_config: {mamba_ssm_cache_dtype: fp32}",
            "kv_cache_config: {mamba_ssm_cache_dtype: float32}",
        ),
        ("dtype: bf16", "dtype: bfloat16"),
        ("speculative_config: {decoding_type: mtp}", "speculative_config: {decoding_type: MTP}"),
        (
            "speculative_config: {decoding_type: MTP, num_next_predict_layers: 2}",
            "rename num_next_predict_layers to num_nextn_predict_layers",
        ),
        (
            "cuda_graph_config: {batch_sizes: [1, 2], max_batch_size: 8}",
            "remove cuda_graph_config.max_batch_size",
        ),
        ("max_seq_len: 32k", "max_seq_len: 32768"),
        ("max_seq_len: 4,096", "max_seq_len: 4096"),
        ("max_seq_len: None", "remove max_seq_len"),
        ("max_seq_len: '4096'", "max_seq_len: 4096"),
        (
            "kv_cache_config: {free_gpu_memory_fraction: 85%}",
            "kv_cache_config: {free_gpu_memory_fraction: 0.85}",
        ),
        ("model_kwargs: {rope_theta: 1000}", "remove model_kwargs"),
    ],
)
def test_a_value_that_the_host_would_misread_gets_the_fix_that_was_meant(tmp_path, line, fix):
    report = run_check(made(MODEL), line, tmp_path)
    assert [found.fix for found in report.findings if found.severity == "error"] == [fix]


def test_each_backend_and_release_has_its_own_names(tmp_path):
    assert run_check(made(MODEL), "attn_backend: flashinfer", tmp_path, backend="_autodeploy").ok
    assert not run_check(made(MODEL), "attn_backend: FLASHINFER", tmp_path, backend="_autodeploy").ok
    assert run_check(made(MODEL), "moe_config: {backend: DENSEGEMM}", tmp_path, trtllm="latest").ok
    assert not run_check(made(MODEL), "attn_backend: flashinfer", tmp_path, trtllm="latest").ok


@pytest.mark.parametrize(("backend", "tokens"), [("pytorch", 131072), ("_autodeploy", 32768)])
def test_a_step_that_does_not_fit_is_refused(tmp_path, backend, tokens):
    (folder,) = skeletons(TWENTY_SEVEN_B)
    report = run_check(folder, f"max_num_tokens: {tokens}", tmp_path, backend=backend)
    assert codes(report) == {"step-too-large"}
    fixed = "\n".join(finding(report, "step-too-large").fix.split(", and "))
    assert run_check(folder, fixed, tmp_path, backend=backend).ok


@pytest.mark.parametrize("goal", [None, Goal.LATENCY])
def test_the_newest_host_gets_a_long_context_on_an_rtx_5090(tmp_path, goal):
    (folder,) = skeletons(TWENTY_SEVEN_B)
    text = recipe_text(ServingRequest(folder, gpu="rtx5090", trtllm="latest"), goal=goal)
    options = yaml.safe_load(text)
    assert options["max_seq_len"] >= 32768 and ("speculative_config" in options) == bool(goal)
    assert "  trtllm-qwen35 serve " in text and run_check(folder, text, tmp_path, trtllm="latest").ok


def test_latest_is_a_release_that_pip_has():
    assert "TensorRT-LLM 1.4.0rc1," in str(run_check(made(MODEL), trtllm="latest"))
