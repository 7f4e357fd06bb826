"""Verdicts on full-size models and on other people's options files."""

import json
import re

import pytest
import yaml

from tests.check.support import recipe_text
from tests.cli.conftest import cli  # noqa: F401
from tests.fixtures import REPOSITORY, SHARED, SHARED_NAMES, made, shared
from trtllm_qwen35 import open_checkpoint
from trtllm_qwen35.checkpoint.config import names_qwen3_5
from trtllm_qwen35.engines.requests import Goal, ServingRequest

from .shipped import SHIPPED, generated
from .support import CLASSIC, NATIVE, codes, finding, run_check, skeletons, with_template

NINE_B, TWENTY_SEVEN_B = "Qwen3.5-9B+nvfp4-mlp", "nvidia-Qwen3.6-27B-NVFP4"
THIRTY_FIVE_B, LARGE_MOE = "nvidia-Qwen3.6-35B-A3B-NVFP4", "nvidia-Qwen3.5-122B-A10B-NVFP4"
SKELETON_WARNINGS = {"template-missing", "tokenizer-missing", "weights-unwritten"}
MODELS = [
    file.parent.name
    for file in sorted(SHARED.glob("published/*/config.json"))
    if names_qwen3_5(json.loads(file.read_text()))
]
MOTIVATING = """\
max_seq_len: 16384
max_num_tokens: 2048
max_batch_size: 512
tensor_parallel_size: 1
kv_cache_config:
  enable_block_reuse: false
  free_gpu_memory_fraction: 0.90
  tokens_per_block: 64
"""


@pytest.fixture(scope="module")
def pinned():
    return dict(zip((NINE_B, TWENTY_SEVEN_B), skeletons(NINE_B, TWENTY_SEVEN_B), strict=True))


@pytest.mark.parametrize("backend", ["pytorch", "_autodeploy"])
@pytest.mark.parametrize(
    ("gpu", "state", "fix"),
    [
        ("rtx5090", "bfloat16", None),
        ("rtx5090", "float32", "max_batch_size: 128; or kv_cache_config: {mamba_ssm_cache_dtype: bfloat16}"),
        ("rtx5080", "bfloat16", "max_batch_size: 32"),
    ],
)
def test_the_motivating_options(pinned, tmp_path, backend, gpu, state, fix):
    options = f"{MOTIVATING}  mamba_ssm_cache_dtype: {state}\n"
    report = run_check(pinned[NINE_B], options, tmp_path, gpu=gpu, backend=backend)
    assert codes(report) == ({"state-too-large"} if fix else set())
    assert finding(report, "prompt-limit").severity == "warning"
    if fix:
        found = finding(report, "state-too-large")
        assert (found.fix, found.place) == (fix, f"{tmp_path}/opts.yaml:3")
        fixed = options.replace("max_batch_size: 512", fix.partition(";")[0])
        assert run_check(pinned[NINE_B], fixed, tmp_path, gpu=gpu, backend=backend).ok


@pytest.mark.parametrize("backend", ["pytorch", "_autodeploy"])
def test_a_state_that_is_too_large_may_be_halved(pinned, tmp_path, backend):
    report = run_check(pinned[NINE_B], MOTIVATING, tmp_path, backend=backend)
    assert "mamba_ssm_cache_dtype: bfloat16" in finding(report, "state-too-large").fix


@pytest.mark.parametrize(
    ("name", "gpu"),
    [
        *((TWENTY_SEVEN_B, gpu) for gpu in ("rtx5090", "rtx4090", "rtx3090", "h100")),
        *(pytest.param(THIRTY_FIVE_B, gpu, marks=pytest.mark.slow) for gpu in ("rtx5090", "rtx4090", "h100")),
        *(pytest.param(LARGE_MOE, gpu, marks=pytest.mark.slow) for gpu in ("h200", "rtxpro6000")),
    ],
)
def test_nvidias_exports_take_their_stored_size(name, gpu):
    report = run_check(*skeletons(name), gpu=gpu)
    assert (
        report.ok and report.figures["dequantized"] == [] and not codes(report, "warning") - SKELETON_WARNINGS
    )
    assert report.figures["memory"]["weights"] <= 1.05 * sum(report.figures["bytes_by_format"].values())


def test_nvidias_27b_on_an_rtx_5090_without_humming(pinned, monkeypatch):
    monkeypatch.setenv("TRTLLM_QWEN35_HUMMING", "0")
    report = run_check(pinned[TWENTY_SEVEN_B])
    assert codes(report) == {"weights-too-large"}
    fix = finding(report, "weights-too-large").fix
    assert fix.startswith("TRTLLM_QWEN35_HUMMING=1") and "TRTLLM_QWEN35_W4A4=1" in fix
    assert run_check(pinned[TWENTY_SEVEN_B], trtllm="1.3.0rc25").ok
    assert run_check(pinned[TWENTY_SEVEN_B], trtllm=NATIVE).ok
    monkeypatch.setenv("TRTLLM_QWEN35_W4A4", "1")
    assert run_check(pinned[TWENTY_SEVEN_B]).ok


@pytest.mark.parametrize(("gpu", "bytes_a_value"), [("rtxpro6000", 2), ("l40s", 2), ("h100", 1)])
def test_nvidias_27b_with_chunked_prefill(pinned, tmp_path, gpu, bytes_a_value):
    report = run_check(pinned[TWENTY_SEVEN_B], "enable_chunked_prefill: true", tmp_path, gpu=gpu)
    # 16 layers of keys and values, in 4 heads of 256.
    assert report.ok and report.figures["memory"]["kv_per_token"] == 16 * 2 * 4 * 256 * bytes_a_value


def test_a_mixed_step_needs_memory_that_the_host_does_not_count(pinned, tmp_path):
    options = f"{MOTIVATING}  mamba_ssm_cache_dtype: bfloat16\n"
    report = run_check(pinned[NINE_B], options, tmp_path)
    found = finding(report, "memory-headroom")
    # The kernel's workspace is for 32 value heads of 128 x 128, and the rest is the sampler's.
    assert report.figures["memory"]["workspace_per_sequence"] == (4 << 20) + 9 * 248320
    assert "512 sequences needs 3.1 GiB" in found.message and found.place.endswith("opts.yaml:7")
    lower = re.search(r"free_gpu_memory_fraction: ([\d.]+)", found.fix)[1]
    fixed = run_check(pinned[NINE_B], options.replace("0.90", lower), tmp_path)
    assert "memory-headroom" not in codes(fixed, "warning") and fixed.figures == report.figures


def test_a_native_hosts_default_batch_size_exhausts_the_gpu(pinned):
    found = finding(run_check(pinned[NINE_B], trtllm=NATIVE), "default-batch-too-large")
    assert "98.2 GiB" in found.message and found.fix == "max_batch_size: 64"


def test_the_longest_context_and_largest_batch_are_the_limits(pinned, tmp_path):
    def report(**values):
        return run_check(pinned[NINE_B], yaml.safe_dump(values), tmp_path, gpu="rtx5080")

    memory = report(max_batch_size=8).figures["memory"]
    longest, largest = memory["longest_context"], memory["largest_batch"]
    assert "context-too-long" not in codes(report(max_batch_size=8, max_seq_len=longest), "warning")
    assert "context-too-long" in codes(report(max_batch_size=8, max_seq_len=longest + 1), "warning")
    assert report(max_batch_size=largest).ok and not report(max_batch_size=largest + 4).ok


@pytest.mark.parametrize(("trtllm", "wanted"), [(CLASSIC, 105_000), (NATIVE, 90_000)])
def test_a_recipe_trades_batch_size_for_the_wanted_context(pinned, trtllm, wanted):
    request = ServingRequest(pinned[NINE_B], gpu="rtx5080", trtllm=trtllm)
    short, long = (yaml.safe_load(recipe_text(request, context=length)) for length in (8192, wanted))
    assert (short["max_seq_len"], long["max_seq_len"]) == (8192, wanted)
    assert long["max_batch_size"] < short["max_batch_size"]
    with pytest.raises(RuntimeError, match=r"(?s)context-too-long.*--max_seq_len \d+"):
        recipe_text(request, context=262_144)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mebibytes"),
    [
        ("Qwen3.5-0.8B", (9.6, 18.6)),
        ("Qwen3.5-2B", (9.6, 18.6)),
        ("Qwen3.5-4B", (25.1, 49.1)),
        ("Qwen3.5-9B", (25.1, 49.1)),
        ("Qwen3.5-27B", (74.8, 146.8)),
        ("Qwen3.5-35B-A3B", (31.4, 61.4)),
        ("Qwen3.5-122B-A10B", (74.5, 146.5)),
        ("Qwen3.5-397B-A17B", (93.2, 183.2)),
    ],
)
def test_recurrent_state_is_as_reported_in_the_field(tmp_path, name, mebibytes):
    for dtype, expected in zip(("bfloat16", "float32"), mebibytes, strict=True):
        report = run_check(*skeletons(name), f"kv_cache_config: {{mamba_ssm_cache_dtype: {dtype}}}", tmp_path)
        assert round(report.figures["memory"]["state_per_sequence"] / 2**20, 1) == expected


@pytest.mark.parametrize("backend", ["pytorch", "_autodeploy"])
@pytest.mark.parametrize("name", [name for name in SHARED_NAMES if "awq" not in name])
def test_no_false_alarm_on_any_modelopt_export(name, backend):
    assert codes(run_check(shared(name), backend=backend)) == set()


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_no_false_alarm_on_any_published_model(tmp_path, name):
    folder = skeletons(*MODELS)[MODELS.index(name)]
    gpu, ranks = ("sm103:400GiB", 16) if "2.4T" in name else ("b200", 8 if "397B" in name else 2)
    # Skeletons of other quantizers' exports are BF16 under a label that a native host would believe.
    labelled = "quantization_config" in json.loads((folder / "config.json").read_text())
    mislabelled = labelled and not (folder / "hf_quant_config.json").exists()
    # A native host rightly gets `needs-convert` for a float32 save too.
    in_float32 = open_checkpoint(folder).config.dtype == "float32"
    for trtllm in (CLASSIC,) if mislabelled or in_float32 else (CLASSIC, NATIVE):
        recipe = recipe_text(ServingRequest(folder, gpu=gpu, trtllm=trtllm), tp_size=ranks)
        assert codes(run_check(folder, recipe, tmp_path, gpu=gpu, trtllm=trtllm)) == set()


def server_options(node):
    """A file for trtllm-serve is its own; a job recipe holds one or more under `trtllm_config`."""
    if "max_num_tokens" in node:
        yield node
    else:
        yield from (
            found for child in node.values() if isinstance(child, dict) for found in server_options(child)
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "file", sorted(SHARED.glob("published/serve-yaml/*.yaml")), ids=lambda file: file.stem
)
def test_no_false_alarm_on_published_options(tmp_path, file):
    (folder,) = skeletons("nvidia-Qwen3.5-397B-A17B-NVFP4")
    sections = list(server_options(yaml.safe_load(file.read_text())))
    assert sections
    for section in sections:
        report = run_check(folder, yaml.safe_dump(section), tmp_path, gpu="gb300", trtllm=NATIVE)
        assert codes(report) == set(), str(report)
        assert "option-unknown" not in codes(report, "warning")


@pytest.mark.parametrize(
    ("name", "parser"), [("qwen3_5_think", "nano-v3"), ("qwen3_5_nothink", "qwen3"), ("qwen3_6", "nano-v3")]
)
def test_parsers_for_the_published_templates(tmp_path, name, parser):
    file = SHARED / "published" / "chat-templates" / f"{name}.jinja"
    if not file.is_file():
        pytest.skip("../shared is absent")
    report = run_check(with_template(tmp_path, file.read_text()), trtllm=NATIVE)
    assert finding(report, "reasoning-parser").fix == f"--reasoning_parser {parser}"
    assert finding(report, "tool-parser").fix == "--tool_parser qwen3_coder"


def test_with_no_gpu_or_host_it_says_what_it_left_out(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    options = "speculative_config: {decoding_type: MTP}"
    report = run_check(made("dense-vlm-bf16"), options, tmp_path, gpu=None, trtllm=None)
    assert report.ok
    assert [f.fix for f in report.findings if f.code == "not-checked"] == [
        "name one: --trtllm 1.2.1",
        "name one: --gpu rtx5090",
    ]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if "b-nvfp4-rtx50" in name[:15] else pytest.mark.slow) for name in SHIPPED],
)
def test_a_shipped_config_is_what_recipe_writes(name):
    assert {file.stem for file in REPOSITORY.glob("configs/*.yaml")} == set(SHIPPED)
    text = (REPOSITORY / "configs" / f"{name}.yaml").read_text()
    assert text == generated(name), "run `python -m tests.check.shipped`"
    assert "warning[" not in text


@pytest.mark.parametrize("goal", Goal)
@pytest.mark.parametrize(
    ("name", "gpu", "gpus", "trtllm"),
    [
        (TWENTY_SEVEN_B, "rtx4090", 1, CLASSIC),
        (TWENTY_SEVEN_B, "rtx5090", 1, "latest"),
        pytest.param(THIRTY_FIVE_B, "rtx3090", 2, CLASSIC, marks=pytest.mark.slow),
        pytest.param("Qwen3.5-4B", "rtx4060ti", 1, CLASSIC, marks=pytest.mark.slow),
        pytest.param("nvidia-Qwen3.5-397B-A17B-NVFP4", "b200", 8, "1.4.0rc2", marks=pytest.mark.slow),
    ],
)
def test_a_recipe_for_each_goal_passes(tmp_path, name, gpu, gpus, trtllm, goal):
    (folder,) = skeletons(name)
    recipe = recipe_text(ServingRequest(folder, gpu=gpu, trtllm=trtllm), tp_size=gpus, goal=goal)
    report, options = run_check(folder, recipe, tmp_path, gpu=gpu, trtllm=trtllm), yaml.safe_load(recipe)
    assert report.ok and codes(report, "warning") <= SKELETON_WARNINGS and options["max_seq_len"] >= 8192
    assert (
        "upper bound" in recipe
        and options["cuda_graph_config"]["max_batch_size"] == options["max_batch_size"]
    )
    if goal is Goal.LATENCY:
        assert "speculative_config" in options and "MTP is off" not in recipe
    elif gpus > 1:
        assert options["moe_expert_parallel_size"] == gpus and "moe_config" in options
        assert options.get("enable_attention_dp", False) == (trtllm != CLASSIC)


def test_a_recipe_takes_the_fewest_gpus_that_hold_the_model(pinned):
    recipe = recipe_text(ServingRequest(pinned[TWENTY_SEVEN_B], gpu="rtx5080", trtllm=CLASSIC))
    assert yaml.safe_load(recipe)["tensor_parallel_size"] == 2


def test_a_recipe_leaves_shared_memory_to_the_system(pinned, tmp_path):
    recipe = recipe_text(ServingRequest(pinned[TWENTY_SEVEN_B], gpu="dgxspark", trtllm=CLASSIC))
    options, memory = (
        yaml.safe_load(recipe),
        run_check(pinned[TWENTY_SEVEN_B], recipe, tmp_path).figures["memory"],
    )
    free = (119 << 30) - memory["weights"] - options["max_batch_size"] * memory["state_per_sequence"]
    assert free * (1 - options["kv_cache_config"]["free_gpu_memory_fraction"]) > 16 << 30


def test_the_bound_is_the_bandwidth_over_what_a_token_reads(pinned):
    """The 27B reads 16.4 GiB for a token: its 18.8 without the embedding. An RTX 4090 has 1008 GB/s."""
    recipe = recipe_text(ServingRequest(pinned[TWENTY_SEVEN_B], gpu="rtx4090", trtllm=CLASSIC))
    assert f"is {1008e9 / (16.4 * 2**30):.0f} tokens a second for one user" in recipe


@pytest.mark.parametrize("trtllm", [CLASSIC, NATIVE])
def test_the_latency_recipe_has_a_long_context_reuse_and_mtp(pinned, trtllm):
    options = yaml.safe_load(
        recipe_text(ServingRequest(pinned[TWENTY_SEVEN_B], gpu="rtx5090", trtllm=trtllm), goal=Goal.LATENCY)
    )
    assert options["max_seq_len"] >= 65536 and options["kv_cache_config"]["enable_block_reuse"]
    assert options["speculative_config"]["decoding_type"] == "MTP"
