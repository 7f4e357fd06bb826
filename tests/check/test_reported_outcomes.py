"""Native verdicts against what people reported of those releases in public. None was reproduced here."""

import pytest
import yaml

from tests.fixtures import SHARED, made

from .support import codes, run_check, skeletons

REFUSED = {"needs-convert", "model-needs-host"}


@pytest.mark.parametrize(
    ("report", "folder", "release", "gpu"),
    [
        (
            "pull 15886: W4A16_NVFP4 is an unknown algorithm",
            lambda: skeletons("nvidia-Qwen3.6-35B-A3B-NVFP4")[0],
            "1.3.0rc19",
            "b200",
        ),
        (
            "issue 14561: AWQ's scales are split as FP8's",
            lambda: made("dense-text-int4-awq"),
            "1.3.0rc15",
            "rtxa6000",
        ),
        (
            "issue 16075: a default NVFP4 export crashes the mapper",
            lambda: made("moe-text-nvfp4"),
            "1.3.0rc20",
            "b200",
        ),
        ("pull 19519: plain FP8 is not handled", lambda: made("dense-text-fp8"), "1.3.0rc26", "h100"),
        ("pull 13090: dense models do not load", lambda: made("dense-vlm-bf16"), "1.3.0rc10", "h100"),
    ],
)
def test_what_failed_for_others_is_refused(report, folder, release, gpu):
    assert codes(run_check(folder(), trtllm=release, gpu=gpu)) & REFUSED, report


def test_nvfp4_experts_on_hopper_are_flagged_before_pull_17293():
    report = run_check(skeletons("nvidia-Qwen3.5-122B-A10B-NVFP4")[0], trtllm="1.3.0rc23", gpu="h20")
    assert any(found.code == "format-needs-gpu" and "MARLIN" in found.fix for found in report.findings)


def test_a_published_deployment_that_ran_passes(tmp_path):
    (folder,) = skeletons("nvidia-Qwen3.5-397B-A17B-NVFP4")
    file = SHARED / "published" / "serve-yaml" / "srt-slurm-397b-nvfp4-rc23-aggregate.yaml"
    options = yaml.safe_dump(yaml.safe_load(file.read_text())["backend"]["trtllm_config"]["aggregated"])
    report = run_check(folder, options, tmp_path, trtllm="1.3.0rc23", gpu="gb300")
    assert report.ok, str(report)
