import os
import shlex
import subprocess

import pytest
import yaml

from tests.check.support import recipe_text
from tests.fixtures import edited, made
from trtllm_qwen35 import Qwen35Error
from trtllm_qwen35.engines.requests import ServingRequest

from .support import NATIVE, THINKING, run_check, with_template


@pytest.mark.parametrize(
    ("trtllm", "backend"),
    [
        *((v, "pytorch") for v in ("1.2.0rc1", "1.2.1", "1.3.0rc22", NATIVE)),
        ("1.2.0rc1", "_autodeploy"),
        ("1.3.0rc6", "_autodeploy"),
    ],
)
def test_passes_a_strict_check(tmp_path, trtllm, backend):
    folder = made("dense-vlm-nvfp4-mlp")
    recipe = recipe_text(ServingRequest(folder, backend, "rtx5090", trtllm), context=3000)
    report = run_check(folder, recipe, tmp_path, trtllm=trtllm, backend=backend, strict=True)
    assert report.ok, str(report)
    options = yaml.safe_load(recipe)
    assert options["max_seq_len"] == 3000
    assert options.get("enable_chunked_prefill") or options["max_num_tokens"] >= 3000
    assert options["kv_cache_config"]["enable_block_reuse"] == (backend == "pytorch")


@pytest.mark.parametrize(
    ("release", "least", "most"), [("1.2.1", 1.01, 1.3), ("1.3.0rc23", 5, 5), (NATIVE, 1.01, 2)]
)
def test_mtp_is_counted(tmp_path, release, least, most):
    folder = made("dense-vlm-bf16")
    recipes = (recipe_text(ServingRequest(folder, gpu="b200", trtllm=release), mtp=mtp) for mtp in (0, 3))
    plain, drafting = (
        run_check(folder, recipe, tmp_path, trtllm=release).figures["memory"] for recipe in recipes
    )
    assert least <= drafting["state_per_sequence"] / plain["state_per_sequence"] <= most
    assert drafting["weights"] > plain["weights"] and drafting["kv_per_token"] == 2 * plain["kv_per_token"]


def test_mtp_is_written_as_the_host_spells_it_and_refused_where_it_lacks_it():
    folder = made("dense-vlm-bf16")
    with pytest.raises(Qwen35Error, match="speculation-unsupported"):
        recipe_text(ServingRequest(folder, gpu="b200", trtllm="1.3.0rc15"), mtp=3)
    assert "num_nextn_predict_layers: 3" in recipe_text(
        ServingRequest(folder, gpu="b200", trtllm="1.2.1"), mtp=3
    )


@pytest.mark.parametrize(
    ("release", "mtp", "wanted"),
    [
        ("1.2.1", 0, {}),
        ("1.3.0rc22", 0, {"guided_decoding_backend": "xgrammar", "sampler_type": "TRTLLMSampler"}),
        ("1.3.0rc26", 3, {"generation_config": "auto", "enable_penalty": True}),
        (
            "latest",
            3,
            {"guided_decoding_backend": "xgrammar", "generation_config": "auto", "enable_penalty": True},
        ),
    ],
)
def test_a_native_host_gets_the_options_that_requests_need(release, mtp, wanted):
    text = recipe_text(ServingRequest(made("dense-vlm-bf16"), gpu="b200", trtllm=release), mtp=mtp)
    options = yaml.safe_load(text)
    options |= options.get("speculative_config", {})
    keys = ("guided_decoding_backend", "sampler_type", "generation_config", "enable_penalty")
    assert {key: options[key] for key in keys if key in options} == wanted
    assert ("fields-ignored" in text) == (release == "1.3.0rc26")


def test_the_header_has_the_command_with_parsers_and_switches(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTLLM_QWEN35_W4A4", "1")
    folder = with_template(tmp_path / "my $(model)", THINKING)
    (line,) = [
        line
        for line in recipe_text(ServingRequest(folder, gpu="b200", trtllm="latest")).splitlines()
        if "trtllm-serve" in line
    ]
    assert shlex.split(line.removeprefix("#")) == [
        *("TRTLLM_QWEN35_W4A4=1", "trtllm-serve", str(folder), "--backend", "pytorch"),
        *(
            "--extra_llm_api_options",
            "opts.yaml",
            "--reasoning_parser",
            "nano-v3",
            "--tool_parser",
            "qwen3_coder",
        ),
    ]


@pytest.mark.parametrize("line_break", ["\n", "\r", "\u2028", "\x85"])
def test_a_path_cannot_add_options(tmp_path, line_break):
    folder = with_template(tmp_path / f"a{line_break}trust_remote_code: true", THINKING)
    assert "trust_remote_code" not in yaml.safe_load(
        recipe_text(ServingRequest(folder, gpu="b200", trtllm="1.2.1"))
    )


def test_a_native_host_gets_no_more_context_than_its_rope_serves(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    folder = edited(
        made("dense-vlm-bf16"), tmp_path, lambda c: c["text_config"]["rope_parameters"].update(yarn)
    )
    recipes = (
        recipe_text(ServingRequest(folder, gpu="b200", trtllm=release)) for release in ("1.2.1", NATIVE)
    )
    assert [yaml.safe_load(recipe)["max_seq_len"] for recipe in recipes] == [16384, 4096]


def test_gpus_that_do_not_divide_the_heads_become_a_pipeline():
    recipe = recipe_text(ServingRequest(made("dense-vlm-bf16"), gpu="h100", trtllm="1.2.1"), tp_size=3)
    assert yaml.safe_load(recipe)["pipeline_parallel_size"] == 3


def test_a_gpu_that_the_host_does_not_support_gets_a_recipe_for_llama_cpp(tmp_path):
    recipe = recipe_text(ServingRequest(made("dense-vlm-bf16"), gpu="v100"))
    assert "trtllm-qwen35 serve" in recipe and "--backend llama.cpp" in recipe
    assert run_check(
        made("dense-vlm-bf16"), recipe, tmp_path, gpu="v100", backend="llama.cpp", strict=True
    ).ok


@pytest.mark.parametrize("name", ["two\nlines", "it's\r\\n \u6a21", os.fsdecode(b"caf\xe9")], ids=range(3))
def test_the_command_can_be_pasted_whatever_the_folders_name(tmp_path, name):
    folder = edited(made("dense-vlm-bf16"), tmp_path / "model").rename(tmp_path / name)
    recipe = recipe_text(ServingRequest(folder, "pytorch", "rtx5090", "1.2.1"))
    (command,) = (line[1:] for line in recipe.split("\n") if "--backend" in line)
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {command}"]).split(b"\0")
    assert os.fsencode(folder) in words
