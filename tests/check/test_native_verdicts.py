"""What `check` says of releases that have their own Qwen3.5, and what it says where that is not known."""

import re
import shlex

import pytest
import torch
import yaml

from tests.check.support import recipe_text
from tests.cli.conftest import cli
from tests.fixtures import edited, made, read_tensors
from trtllm_qwen35.engines.native import releases as native_releases
from trtllm_qwen35.engines.requests import ServingRequest
from trtllm_qwen35.hosts import capabilities
from trtllm_qwen35.hosts.releases import Since

from .support import codes, finding, run_check, skeletons

__all__ = ["cli"]
LATE = "1.4.0rc2"
UNKNOWN = "the release that changed this is not known"


def verdict(report, code):
    return next((found.severity for found in report.findings if found.code == code), None)


def converted(cli, report, code):
    words = shlex.split(finding(report, code).fix.partition("trtllm-qwen35 ")[2])
    assert cli(*words).exit_code == 0
    return words[2]


def test_each_row_of_the_release_table_cites_its_source():
    loading = [row for row in vars(native_releases).values() if isinstance(row, Since)]
    for row in (*capabilities.SINCE.values(), capabilities.AUTODEPLOY_REMOVED, *loading):
        assert re.search(r"(PR|issue) \d{5}|(\.py|/\w+) at 1\.\d", row.source), row.source


@pytest.mark.parametrize(("candidate", "says"), [(10, "clears"), (12, UNKNOWN), (14, None)])
def test_early_hosts_lose_the_state_between_chunks(tmp_path, candidate, says):
    folder, release = made("moe-vlm-bf16"), f"1.3.0rc{candidate}"
    report = run_check(folder, "enable_chunked_prefill: true", tmp_path, trtllm=release)
    assert verdict(report, "chunked-prefill") == (says and "warning")
    assert says is None or says in finding(report, "chunked-prefill").message
    unchunked = run_check(folder, "max_num_tokens: 64", tmp_path, trtllm=release)
    assert ("enable_chunked_prefill" in finding(unchunked, "prompt-limit").fix) == (says is None)


@pytest.mark.parametrize(("candidate", "chunks"), [(13, False), (14, True)])
def test_a_recipe_chunks_only_where_the_state_lasts(cli, tmp_path, candidate, chunks):
    release = f"1.3.0rc{candidate}"
    assert cli("convert", made("moe-vlm-bf16"), tmp_path / "out", "--trtllm", release).exit_code == 0
    recipe = recipe_text(ServingRequest(tmp_path / "out", gpu="b200", trtllm=release))
    assert yaml.safe_load(recipe)["enable_chunked_prefill"] is chunks


@pytest.mark.parametrize(
    ("name", "gpu", "release", "severity"),
    [
        ("dense-vlm-recipe", "h100", LATE, None),
        ("dense-vlm-recipe", "l40s", LATE, None),
        ("moe-vlm-recipe", "h100", LATE, None),
        ("dense-vlm-recipe", "a100", LATE, "error"),
        ("dense-vlm-recipe", "rtx5090", "1.3.0rc21", "error"),
        ("dense-vlm-recipe", "rtx5090", "1.3.0rc24", "warning"),
        ("dense-vlm-recipe", "rtx5090", "1.3.0rc25", None),
        ("dense-vlm-nvfp4-mlp", "h100", "1.3.0rc19", "error"),
    ],
)
def test_nvfp4_on_each_gpu(name, gpu, release, severity):
    report = run_check(made(name), gpu=gpu, trtllm=release)
    assert verdict(report, "format-needs-gpu") == severity and report.ok == (severity != "error")
    assert (UNKNOWN in str(report)) == (severity == "warning")


def test_marlin_is_asked_for_where_the_host_would_not_choose_it(tmp_path):
    folder, target = made("dense-vlm-nvfp4-mlp"), {"gpu": "h100", "trtllm": LATE}
    fix = finding(run_check(folder, **target), "format-needs-gpu").fix
    for options in (fix, recipe_text(ServingRequest(folder, **target))):
        assert verdict(run_check(folder, options, tmp_path, **target), "format-needs-gpu") is None


def test_data_centre_blackwell_rounds_the_activations_of_weight_only_nvfp4():
    assert verdict(run_check(made("dense-vlm-recipe"), gpu="b200", trtllm=LATE), "w4a4") == "warning"
    assert verdict(run_check(made("dense-vlm-recipe"), gpu="h100", trtllm=LATE), "w4a4") is None


def test_nvidias_27b_runs_on_hopper():
    (folder,) = skeletons("nvidia-Qwen3.6-27B-NVFP4")
    assert codes(run_check(folder, gpu="h100", trtllm=LATE)) == set()


@pytest.mark.parametrize(
    ("method", "more", "candidate", "severity"),
    [
        ("DFlash", "", 14, "error"),
        ("DFlash", "", 15, "warning"),
        ("DFlash", "", 29, None),
        ("Eagle3", "", 22, "error"),
        ("Eagle3", "enable_attention_dp: true", 22, None),
        ("Eagle3", "", 27, "warning"),
        ("Eagle3", "", 29, None),
        ("NGram", "", 29, "error"),
    ],
)
def test_drafts(tmp_path, method, more, candidate, severity):
    options = f"speculative_config: {{decoding_type: {method}, max_draft_len: 3}}\n{more}"
    report = run_check(made("moe-vlm-bf16"), options, tmp_path, gpu="b200", trtllm=f"1.3.0rc{candidate}")
    assert verdict(report, "speculation-unsupported") == severity


def in_text(**values):
    return lambda config: config["text_config"].update(values)


def theta_outside_its_section(config):
    text = config["text_config"]
    text["rope_scaling"] = {"rope_type": "default", "mrope_section": text["rope_parameters"]["mrope_section"]}


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (in_text(rms_norm_eps="1e-6"), "quoted number"),
        (in_text(num_hidden_layers=4.0), "decimal count"),
        (in_text(hidden_act=None), "null"),
        (in_text(dtype="torch.bfloat16"), "before a dtype"),
        (lambda config: config.update(model_type="qwen3_5_moe"), "by model_type"),
        (theta_outside_its_section, "rope_theta"),
    ],
)
def test_a_config_that_only_we_repair(cli, tmp_path, monkeypatch, edit, cause):
    monkeypatch.chdir(tmp_path)
    folder = edited(made("dense-vlm-bf16"), tmp_path / "model", config=edit)
    assert run_check(folder).ok
    report = run_check(folder, trtllm=LATE)
    assert codes(report) == {"needs-convert"} and cause in finding(report, "needs-convert").message
    assert verdict(run_check(converted(cli, report, "needs-convert"), trtllm=LATE), "needs-convert") is None


def test_an_expert_that_calibration_missed_gets_its_layers_largest_scale(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    missed = "model.layers.0.mlp.experts.5.down_proj.input_scale"
    folder = edited(made("moe-text-nvfp4"), tmp_path / "model", tensors=lambda tensors: tensors.pop(missed))
    report = run_check(folder, gpu="b200", trtllm=LATE)
    assert "input_scale" in finding(report, "needs-convert").message
    others = [
        scale
        for name, scale in read_tensors(folder).items()
        if re.fullmatch(r"model.layers.0.mlp.experts.\d+.down_proj.input_scale", name)
    ]
    out = tmp_path / converted(cli, report, "needs-convert")
    assert read_tensors(out)[missed] == torch.stack(others).max()
    assert run_check(out, gpu="b200", trtllm=LATE).ok
