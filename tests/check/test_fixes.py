"""Each printed fix, read as a user reads it, mends its finding, and the first fixes lead to a pass."""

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
from trtllm_qwen35.commands import deployment, fixes
from trtllm_qwen35.engines.trtllm import engine
from trtllm_qwen35.hosts.capabilities import capabilities_of
from trtllm_qwen35.hosts.releases import Release

from .support import finding, run_check, skeletons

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


def after_following(fix, state, scratch):
    state = state | {"options": yaml.safe_load(yaml.safe_dump(state["options"]))}
    for step in fix.split(", and "):
        follow(step, state, scratch)
    return state, report_of(state, scratch)


def random_state(seed, folders):
    choose, options = random.Random(seed), {}
    for line in choose.sample(OPTIONS, choose.randint(1, 4)):
        options |= yaml.safe_load(line)
    state = {"path": choose.choice(folders), "gpu": choose.choice(GPUS), "trtllm": choose.choice(RELEASES)}
    return state | {
        "backend": choose.choice(["pytorch", "pytorch", "pytorch", "_autodeploy"]),
        "options": options,
    }


def assert_each_fix_mends_its_finding(state, report, scratch, converts):
    for found in report.findings:
        assert found.severity != "error" or found.changes, (state, found)
        for change in found.changes:
            keys = [key for key, _ in change.options]
            assert len(keys) == len(set(keys)), found
            if converts or not change.converts:
                with mock.patch.dict(os.environ):
                    _, after = after_following(change.text, state, scratch)
                messages = [other.message for other in after.findings]
                assert found.message not in messages, f"{state}\n{found}\n{change.text}"


def assert_first_fixes_lead_to_a_pass(state, report, scratch, converts):
    path = [state]
    with mock.patch.dict(os.environ):
        while not report.ok:
            errors = [finding for finding in report.findings if finding.severity == "error"]
            if (change := errors[0].changes[0]).converts and not converts:
                return
            state, report = after_following(change.text, state, scratch)
            assert (state not in path or change.switches) and len(path) < 12, f"{path}\n{report}"
            path.append(state)


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in range(25, 250, 25))]
)
@pytest.mark.parametrize("large", [False, True])
def test_printed_fixes_work_and_lead_in_no_circle(tmp_path, first, large):
    """A skeleton has no weights to convert."""
    folders, failed = skeletons(*LARGE) if large else [made(name) for name in SMALL], 0
    for seed in range(first, first + 25):
        report = report_of(state := random_state(seed, folders), tmp_path)
        assert_each_fix_mends_its_finding(state, report, tmp_path, converts=not large)
        assert_first_fixes_lead_to_a_pass(state, report, tmp_path, converts=not large)
        failed += not report.ok
    assert failed >= 12


FIVE_ERRORS = """
max_batch_size: 512
max_beam_width: 2
max_seq_len: 262144
kv_cache_config: {enable_block_reuse: true, dtype: nvfp4}
torch_compile_config: {enable_fullgraph: true}
"""


def test_each_error_has_its_own_fix_and_the_set_is_tried_once(tmp_path, monkeypatch):
    assess = mock.Mock(wraps=fixes.assess)
    monkeypatch.setattr(fixes, "assess", assess)
    report = run_check(skeletons(LARGE[1])[0], FIVE_ERRORS, tmp_path)
    own = [found.changes[0].text for found in report.findings if found.severity == "error"]
    assert len(set(own)) == len(own) >= 4 and not any(", and " in fix for fix in own)
    assert sorted(finding(report, "fixes-tried").fix.split(", and ")) == sorted(own)
    assert assess.call_count == 2


def test_the_installation_is_probed_once(tmp_path, monkeypatch):
    monkeypatch.setattr(deployment, "probe_host", lambda: capabilities_of(Release.parse("1.2.1")))
    monkeypatch.setattr(engine, "hook_findings", probe := mock.Mock(return_value=[]))
    assert not run_check(made("dense-vlm-bf16"), FIVE_ERRORS, tmp_path, trtllm=None).ok
    assert probe.call_count == 1


def test_what_would_still_fail_after_the_fixes_is_said(tmp_path):
    report = run_check(made("moe-vlm-recipe"), "max_batch_size: many", tmp_path, gpu="t4", backend="pytorch")
    tried = finding(report, "fixes-tried")
    assert "--backend llama.cpp" in tried.message and tried.fix == "remove max_batch_size"


def test_no_fix_sets_up_reuse_and_turns_it_off(tmp_path):
    options = "enable_chunked_prefill: true\nkv_cache_config: {enable_block_reuse: true}"
    report = run_check(skeletons(LARGE[1])[0], options, tmp_path, trtllm="latest")
    assert (
        finding(report, "block-reuse").fix
        == "kv_cache_config: {mamba_state_config: {periodic_snapshot_interval: 4096}}"
    )


@pytest.mark.parametrize("cache", ["", "kv_cache_config: {dtype: fp8}"])
def test_the_fixes_for_long_prompts_and_for_the_cache_do_not_undo_each_other(tmp_path, cache):
    start = {"path": skeletons(LARGE[1])[0], "gpu": "rtx5090", "trtllm": "1.2.1"}
    for code, chunks in (("prompt-limit", "false"), ("kv-cache", "true")):
        state = start | {"options": yaml.safe_load(f"enable_chunked_prefill: {chunks}\n{cache}")}
        for found in (found for found in report_of(state, tmp_path).findings if found.code == code):
            for change in found.changes:
                _, after = after_following(change.text, state, tmp_path)
                assert not [f for f in after.findings if f.code in ("prompt-limit", "kv-cache") and f.changes]
