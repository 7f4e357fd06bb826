"""Each printed fix, read as a user reads it, makes `check` pass."""

import os
import random
import shlex
from unittest import mock

import pytest
import yaml
from click.testing import CliRunner

from tests.fixtures import made
from trtllm_qwen35 import check
from trtllm_qwen35.cli import main
from trtllm_qwen35.commands.fixes import NO_FIX

from .support import skeletons

SMALL = ["dense-vlm-bf16", "dense-vlm-recipe", "dense-text-fp8-block", "moe-vlm-recipe", "moe-text-fp8"]
LARGE = ["Qwen3.5-9B+nvfp4-mlp", "nvidia-Qwen3.6-27B-NVFP4"]
GPUS = ["v100", "t4", "rtx3060", "rtx3090", "rtx4090", "h100", "b200", "rtx5080", "rtx5090", "dgxspark"]
RELEASES = ["1.1.0", "1.2.0rc1", "1.2.1", "1.3.0rc6", "1.3.0rc9", "1.3.0rc15", "1.3.0rc22", "latest"]
OPTIONS = """
max_batch_size: 4096
max_batch_size: 60000
max_batch_size: many
max_seq_len: 262144
max_num_token: 512
tensor_parallel_size: 3
tensor_parallel_size: 2
pipeline_parallel_size: 2
moe_expert_parallel_size: 5
context_parallel_size: 2
enable_attention_dp: true
enable_chunked_prefill: true
enable_block_reuse: true
max_beam_width: 2
dtype: float32
attn_backend: FLASHINFER
lora_config: {max_lora_rank: 8}
torch_compile_config: {enable_fullgraph: true}
cache_transceiver_config: {backend: UCX}
cuda_graph_config: {enable_padding: true}
kv_cache_config: {dtype: fp8, mamba_ssm_cache_dtype: float32}
kv_cache_config: {dtype: nvfp4, enable_block_reuse: true}
kv_cache_config: {free_gpu_memory_fraction: 90, tokens_per_block: 0}
speculative_config: {decoding_type: MTP, num_nextn_predict_layers: 3}
speculative_config: {decoding_type: MTP, use_mtp_vanilla: true}
speculative_config: {decoding_type: NGram}
speculative_config: {decoding_type: Medusa}
""".strip().splitlines()


def merge(options, more):
    for key, value in more.items():
        if isinstance(value, dict) and isinstance(options.get(key), dict):
            merge(options[key], value)
        else:
            options[key] = value


def follow(step, state, scratch):
    options, words = state["options"], step.split()
    if "trtllm-qwen35 convert" in step:
        _, source, _, *flags = shlex.split(step.partition("trtllm-qwen35 ")[2])
        state["path"] = scratch / f"copy-{len(list(scratch.iterdir()))}"
        result = CliRunner().invoke(main, ["convert", source, str(state["path"]), *flags])
        assert result.exit_code == 0, result.output
    elif step.startswith("use TensorRT-LLM"):
        state["trtllm"] = words[-1]
    elif step.startswith("TRTLLM_QWEN35_"):
        os.environ.update([words[0].split("=")])
    elif step.startswith("--"):
        state[words[0][2:]] = words[1]
    elif words[0] == "rename":
        options[words[3]] = options.pop(words[1])
    elif words[0] == "indent":
        merge(options, {words[3].strip("`:"): {words[1]: options.pop(words[1])}})
    elif words[0] == "remove":
        section, _, key = words[1].rpartition(".")
        del (options[section] if section else options)[key]
        if section and not options[section]:
            del options[section]
    else:
        merge(options, yaml.safe_load(step))


def report_of(state, scratch):
    (scratch / "opts.yaml").write_text(yaml.safe_dump(state["options"]))
    settings = {key: value for key, value in state.items() if key != "options"}
    return check(**settings, config=scratch / "opts.yaml")


def assert_fixes_pass(seed, folders, scratch, converts):
    choose, options = random.Random(seed), {}
    for line in choose.sample(OPTIONS, choose.randint(1, 4)):
        options |= yaml.safe_load(line)
    start = {"path": choose.choice(folders), "gpu": choose.choice(GPUS), "trtllm": choose.choice(RELEASES)}
    start["backend"] = choose.choice(["pytorch", "pytorch", "pytorch", "_autodeploy"])
    report = report_of(start | {"options": options}, scratch)
    for finding in report.findings:
        assert finding.severity != "error" or (finding.changes and finding.fix != NO_FIX), (
            start,
            options,
            finding,
        )
        for fix in finding.fix.split("; or ") if finding.changes and finding.severity != "note" else ():
            if "convert" in fix and not converts:
                continue
            state = start | {"options": yaml.safe_load(yaml.safe_dump(options))}
            with mock.patch.dict(os.environ):
                for step in fix.split(", and "):
                    follow(step, state, scratch)
                after = report_of(state, scratch)
            assert after.ok, f"{start}\n{options}\n{finding}\n\n{after}"
            assert finding.message not in [found.message for found in after.findings]
    return report.ok


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in range(40, 400, 40))]
)
@pytest.mark.parametrize("large", [False, True])
def test_every_printed_fix_passes(tmp_path, first, large):
    """A skeleton has no weights to convert."""
    folders = skeletons(*LARGE) if large else [made(name) for name in SMALL]
    passed = [
        assert_fixes_pass(seed, folders, tmp_path, converts=not large) for seed in range(first, first + 40)
    ]
    assert passed.count(False) >= 20


def test_several_changes_are_printed_together(tmp_path):
    (tmp_path / "opts.yaml").write_text("max_beam_width: 2\nlora_config: {max_lora_rank: 8}")
    report = check(made("dense-vlm-bf16"), config=tmp_path / "opts.yaml", gpu="h100", trtllm="1.2.1")
    assert report.findings[0].fix == "max_beam_width: 1, and remove lora_config"


@pytest.mark.parametrize("backend", ["pytorch", "_autodeploy"])
def test_a_fix_that_leaves_the_host_has_no_steps_for_the_host(tmp_path, backend):
    (tmp_path / "opts.yaml").write_text("max_batch_size: many")
    settings = {"gpu": "t4", "trtllm": "latest", "backend": backend}
    report = check(made("moe-vlm-recipe"), config=tmp_path / "opts.yaml", **settings)
    errors = [finding for finding in report.findings if finding.severity == "error"]
    assert len(errors) == 3
    for finding in errors:
        assert sorted(finding.fix.split(", and ")) == ["--backend llama.cpp", "max_batch_size: 1"]
