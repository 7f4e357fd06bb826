"""A bad file gets one refusal that names it, never a traceback; a checkpoint is only ever data."""

import json
import pickle
import random

import pytest
import torch

from tests.check.support import codes, finding, run_check, with_template
from tests.cli.conftest import cli  # noqa: F401
from tests.fixtures import edited, made
from trtllm_qwen35 import Qwen35Error, load_model, smoke
from trtllm_qwen35.checkpoint import chat_template

NORM = "model.norm.weight"
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1.5,
    10**30,
    float("inf"),
    "",
    "x\x1b[2J",
    "\ud800",
    [],
    [[]],
    ["x"],
    {},
    {"a": {}},
]


@pytest.fixture
def folder(tmp_path):
    return edited(made("dense-text-fp8"), tmp_path / "model")


def rewrite_header(folder, edit):
    file = folder / "model.safetensors"
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    text = edit(header)
    encoded = (text if isinstance(text, str) else json.dumps(header)).encode()
    file.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data[end:])


def rewrite_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def with_length(folder, length):
    file = folder / "model.safetensors"
    file.write_bytes(length.to_bytes(8, "little") + file.read_bytes()[8:])


def with_index(folder, target):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {NORM: str(target)}}))


def set_scale(folder, value):
    name = "model.layers.1.mlp.down_proj.weight_scale"
    edited(made("dense-text-fp8"), folder, tensors=lambda t: t.update({name: torch.tensor(value)}))


DAMAGE = {
    "truncated": (lambda f: (f / "model.safetensors").open("r+b").truncate(500_000), "model.safetensors"),
    "header longer than the file": (lambda f: with_length(f, 2**63), "model.safetensors"),
    "header length too short": (lambda f: with_length(f, 100), "model.safetensors"),
    "offsets outside": (
        lambda f: rewrite_header(f, lambda h: h[NORM].update(data_offsets=[2**40, 2**40 + 256])),
        "model.safetensors",
    ),
    "overlap": (lambda f: rewrite_header(f, lambda h: h[NORM].update(data_offsets=[0, 256])), "overlap"),
    "name twice": (
        lambda f: rewrite_header(f, lambda h: json.dumps(h).replace(NORM, "lm_head.weight")),
        "model.safetensors",
    ),
    "absurd shape": (lambda f: rewrite_header(f, lambda h: h[NORM].update(shape=[10**18] * 10**5)), NORM),
    "nested header": (lambda f: rewrite_header(f, lambda h: "[" * 10**5), "model.safetensors"),
    "index climbs out": (lambda f: with_index(f, "../outside.safetensors"), "outside the folder"),
    "index is absolute": (lambda f: with_index(f, f.parent / "outside.safetensors"), "outside the folder"),
    "absurd config": (lambda f: rewrite_json(f / "config.json", hidden_size=10**15), "hidden_size"),
    "a million experts": (
        lambda f: rewrite_json(
            f / "config.json",
            num_hidden_layers=1024,
            layer_types=None,
            num_experts=4096,
            num_experts_per_tok=1,
            moe_intermediate_size=1,
            shared_expert_intermediate_size=1,
        ),
        "lacks",
    ),
    "nested config": (lambda f: (f / "config.json").write_text('{"a":' * 10**5), "config.json"),
    "NaN scale": (lambda f: set_scale(f, float("nan")), "down_proj.weight_scale"),
    "zero scale": (lambda f: set_scale(f, 0.0), "down_proj.weight_scale"),
    "negative scale": (lambda f: set_scale(f, -1.0), "down_proj.weight_scale"),
}


@pytest.mark.parametrize("command", ["check", "smoke", "convert"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_refused_by_name_with_nothing_written(cli, folder, damage, command):  # noqa: F811
    spoil, words = DAMAGE[damage]
    spoil(folder)
    before = set(folder.parent.rglob("*"))
    result = cli(command, folder, *[folder.parent / "out"] * (command == "convert"))
    assert result.exit_code == 1
    assert words in result.output and str(folder) in result.output and len(result.output) < 3000
    assert set(folder.parent.rglob("*")) == before


def paths_in(value, path=()):
    children = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    return [found for key, child in children for found in [(*path, key), *paths_in(child, (*path, key))]]


def mutate(value, rng):
    *parents, last = rng.choice(paths_in(value))
    for key in parents:
        value = value[key]
    if rng.random() < 0.15:
        del value[last]
    else:
        value[last] = rng.choice(ODD_VALUES)


def assert_reports(report):
    """No exception got this far, and what is printed can't drive a terminal."""
    assert "\x1b" not in str(report).encode().decode()


@pytest.mark.parametrize(
    "name", ["config.json", "hf_quant_config.json", "generation_config.json", "tokenizer_config.json"]
)
def test_fuzzed_json(tmp_path, name):
    folder, rng = edited(made("moe-vlm-recipe"), tmp_path), random.Random(name)
    (folder / "chat_template.jinja").unlink()
    original = json.loads((folder / name).read_text())
    original.pop("quantization_config", None)
    for _ in range(150 if "config" in name[:15] else 30):
        content = json.loads(json.dumps(original))
        mutate(content, rng)
        (folder / name).write_text(json.dumps(content))
        assert_reports(run_check(folder, trtllm=rng.choice(["1.2.1", "1.3.0rc12", "1.4.0"])))


def test_fuzzed_header(folder):
    (folder / "chat_template.jinja").unlink()
    rng, original, refused = random.Random(0), (folder / "model.safetensors").read_bytes(), 0
    for round_ in range(200):
        data = bytearray(original)
        if round_ % 2:
            data[rng.randrange(8 + int.from_bytes(data[:8], "little"))] = rng.randrange(256)
        (folder / "model.safetensors").write_bytes(data)
        if not round_ % 2:
            rewrite_header(folder, lambda header: mutate(header, rng))
        report = run_check(folder)
        assert_reports(report)
        refused += not report.ok
    assert refused > 190


OPTIONS = {
    **dict.fromkeys(
        [
            "max_batch_size",
            "max_seq_len",
            "max_num_tokens",
            "tensor_parallel_size",
            "pipeline_parallel_size",
            "moe_expert_parallel_size",
        ],
        2,
    ),
    "dtype": "auto",
    "enable_attention_dp": True,
    "reasoning_parser": "qwen3",
    "revision": "main",
    "kv_cache_config": {
        "dtype": "fp8",
        "mamba_ssm_cache_dtype": "auto",
        "free_gpu_memory_fraction": 0.5,
        "enable_block_reuse": True,
        "mamba_state_config": {"periodic_snapshot_interval": 2},
    },
    "speculative_config": {"decoding_type": "MTP", "max_draft_len": 2},
    "moe_config": {"backend": "CUTLASS"},
    "cuda_graph_config": {"enable_padding": True},
}


def test_fuzzed_options(tmp_path):
    folder, rng = edited(made("moe-vlm-recipe"), tmp_path / "model"), random.Random(0)
    (folder / "chat_template.jinja").unlink()
    for _ in range(200):
        options = json.loads(json.dumps(OPTIONS))
        mutate(options, rng)
        target = {"trtllm": rng.choice(["1.2.1", "1.4.0"]), "backend": rng.choice(["pytorch", "_autodeploy"])}
        assert_reports(run_check(folder, json.dumps(options), tmp_path, **target))


class Bomb:
    def __init__(self, witness):
        self.witness = witness

    def __reduce__(self):
        return open, (str(self.witness), "w")


def test_neither_its_code_nor_its_pickles_run(cli, folder, tmp_path):  # noqa: F811
    witness = tmp_path / "ran"
    (folder / "custom.py").write_text(f"open({str(witness)!r}, 'w')")
    rewrite_json(
        folder / "config.json", auto_map={"AutoConfig": "custom.C", "AutoModelForCausalLM": "custom.M"}
    )
    rewrite_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.T", "custom.T"]})
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Bomb(witness)))
    assert cli("smoke", folder, "--max_tokens", 4).exit_code == 0
    (folder / "model.safetensors").unlink()
    with pytest.raises(Qwen35Error, match="pickles are never opened"):
        load_model(folder)
    assert not witness.exists()


ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ ''.__class__.__mro__ }}", "SecurityError"),
        (ENDLESS, "more than 3 seconds"),
        ("{{ 'a' * 10**10 }}", "MemoryError"),
    ],
    ids=["escape", "time", "memory"],
)
def test_a_template_runs_in_a_sandbox_on_a_clock(tmp_path, monkeypatch, template, words):
    monkeypatch.setattr(chat_template, "TIME_LIMIT_SECONDS", 3 if template == ENDLESS else 60)
    folder = with_template(tmp_path, template)
    for report in (run_check(folder), smoke(folder)):
        assert words in finding(report, "template-invalid").message


def test_a_tensors_name_cannot_drive_the_terminal(tmp_path):
    name = "x\x1b]0;title\x07\nerror[fake]: \u202e"
    report = run_check(
        edited(made("dense-text-fp8"), tmp_path, tensors=lambda t: t.update({name: torch.ones(1)}))
    )
    assert codes(report) == {"tensor-unexpected"}
    assert not {"\x1b", "\x07", "\u202e"} & set(str(report)) and "\nerror[fake]" not in str(report)
