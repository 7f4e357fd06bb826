"""`smoke MERGED --against ADAPTER`."""

import shlex

import pytest
import torch
import transformers

import trtllm_qwen35
from tests.convert.adapters import MLX, PEFT, RANK, TEXT, in_float32, merge, noise, pair, run, saved
from tests.fixtures import edited, expected, made
from trtllm_qwen35.checkpoint.adapter import adapted, read_adapter
from trtllm_qwen35.commands.smoke.merge_models import Unmerged
from trtllm_qwen35.commands.smoke.packing import pack

DENSE, MOE = "dense-vlm-bf16", "moe-vlm-bf16"
ATTENTION = f"{TEXT}.layers.1.linear_attn"


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def text(tmp_path):
    """It is shorter than the built-in text, which saves time."""
    (tmp_path / "text.txt").write_text("A merge must compute what was trained, token by token. " * 3)
    return tmp_path / "text.txt"


def small_adapter(folder, size=1.0, **settings):
    columns = trtllm_qwen35.open_checkpoint(made(DENSE)).config.value_dim
    tensors = pair(f"{ATTENTION}.out_proj", size * noise(RANK, columns), noise(128, RANK))
    return saved(folder, tensors, PEFT | settings)


def codes(report):
    return {finding.code for finding in report.findings}


def test_the_command_that_convert_prints_passes(tmp_path, text):
    output = merge(small_adapter(tmp_path / "my adapter"), tmp_path / "out", made(DENSE)).stdout
    words = shlex.split(output.splitlines()[-1].partition("trtllm-qwen35 ")[2])
    result = run(*words, "--text", text)
    assert result.exit_code == 0 and "smoke passed" in result.output and "warning" not in result.output


def test_a_model_without_a_slight_adapter_fails(tmp_path, text):
    """The module changes by less than the 2% that an export is allowed."""
    adapter = small_adapter(tmp_path / "adapter", 0.015, base_model_name_or_path=str(made(DENSE)))
    report = trtllm_qwen35.smoke(made(DENSE), against=adapter, text=text)
    assert "export-differs" in codes(report) and report.comparison.worst_error < 0.02
    assert report.comparison.parts_at == "model.layers.1.linear_attn"


def test_an_adapter_that_rounding_loses_gets_a_warning(tmp_path, text):
    adapter = small_adapter(tmp_path / "adapter", 0.002)
    merge(adapter, tmp_path / "out", made(DENSE))
    report = trtllm_qwen35.smoke(tmp_path / "out", against=adapter, base=made(DENSE), text=text)
    assert report.ok and "export-lossy" in codes(report)


@pytest.mark.slow
def test_experts_that_were_merged_in_the_wrong_layout_fail(tmp_path):
    tensors = pair(f"{TEXT}.layers.2.mlp.experts", noise(12 * RANK, 128), noise(256, 12 * RANK))
    grouped = saved(tmp_path / "grouped", tensors, PEFT | {"lora_B_layout": "grouped_by_expert"})
    for adapter, parts_at in ((grouped, None), (saved(tmp_path / "plain", tensors), "model.layers.2.mlp")):
        merge(adapter, out := tmp_path / f"{adapter.name}-merged", made(MOE))
        report = trtllm_qwen35.smoke(out, against=grouped, base=made(MOE))
        assert report.comparison.parts_at == parts_at and report.ok == (parts_at is None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("base", "flags"), [(DENSE, ["--to", "fp16", "--text-only"]), ("dense-vlm-nvfp4-mlp", []),
                        ("dense-vlm-nvfp4-mlp", ["--to", "bf16"]), ("tied", [])]
)  # fmt: skip
def test_other_bases_and_types_pass(tmp_path, text, base, flags):
    base = in_float32(DENSE, tmp_path / "base", tie_word_embeddings=True) if base == "tied" else made(base)
    stem = "language_model.model.embed_tokens"
    tensors = {f"{stem}.lora_a": noise(272, RANK), f"{stem}.lora_b": noise(RANK, 128)}
    adapter = saved(tmp_path / "adapter", tensors, MLX)
    merge(adapter, tmp_path / "out", base, *flags)
    assert trtllm_qwen35.smoke(tmp_path / "out", against=adapter, base=base, text=text).ok
    assert not trtllm_qwen35.smoke(base, against=adapter, base=base, text=text).ok


@pytest.mark.slow
@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="PEFT needs Transformers 5 here")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (DENSE, {"target_modules": "all-linear", "use_dora": True, "modules_to_save": ["norm"]}),
        (DENSE, {"target_modules": ["embed_tokens", "lm_head"], "use_rslora": True}),
        (MOE, {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
)  # fmt: skip
def test_the_reference_is_pefts_unmerged_model_and_pefts_merge_passes(tmp_path, name, settings):
    from tests.convert.test_lora import trained

    folder = in_float32(name, tmp_path / "base")
    model, base = trained(folder, tmp_path / "adapter", **settings), trtllm_qwen35.open_checkpoint(folder)
    adapter, ids = read_adapter(tmp_path / "adapter", base.config), expected(folder)[0][:1]
    with torch.no_grad():
        reference = Unmerged(adapted(base, adapter, folder)[0], adapter.updates)
        logits = torch.cat(list(reference.logits(reference.final_states(pack([tuple(ids[0].tolist())])))))
        assert (logits - model(input_ids=ids).logits[0]).abs().max() < 1e-3
    weights = {key: value.bfloat16() for key, value in model.merge_and_unload().state_dict().items()}
    merged = edited(folder, tmp_path / "merged", tensors=lambda tensors: tensors.update(weights))
    report = trtllm_qwen35.smoke(merged, against=tmp_path / "adapter")
    assert report.ok, str(report)


@pytest.mark.parametrize(
    ("merged", "named", "words"),
    [
        (DENSE, None, "add --base"),
        (DENSE, "/no/such/base", "add --base"),
        ("dense-vlm-nvfp4-mlp", DENSE, "quantized after the merge"),
    ],
)
def test_what_cannot_be_proved_is_refused(tmp_path, merged, named, words):
    named = str(made(named)) if named == DENSE else named
    adapter = small_adapter(tmp_path / "adapter", base_model_name_or_path=named)
    result = run("smoke", made(merged), "--against", adapter)
    assert result.exit_code == 1 and words in result.output
