import subprocess
import sys

import pytest
import torch

import trtllm_qwen35
from tests.fixtures import NAMES, edited, expected, made
from tests.fixtures.cache import REPOSITORY
from tests.smoke import faults
from tests.smoke.bases import base_of
from tests.smoke.fake_server import codes, errors, tokenizer_of
from trtllm_qwen35.commands.smoke.comparison import Figures, measure
from trtllm_qwen35.commands.smoke.packing import pack
from trtllm_qwen35.commands.smoke.reference import Reference

BASE = "dense-vlm-bf16"
QUICK = ("dense-text-fp8", "dense-vlm-nvfp4-kv", "moe-text-nvfp4")
HONEST = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
    for name in NAMES
    if not name.endswith(("awq", "bf16"))
]


@pytest.mark.parametrize("name", HONEST)
def test_honest_exports_pass(name, tmp_path):
    report = trtllm_qwen35.smoke(made(name), against=base_of(name, tmp_path))
    assert (report.ok, report.comparison.parts_at) == (True, None) and report.comparison.worst_error > 0.01


@pytest.mark.parametrize("name", ["dense-text-nvfp4-awq", "dense-text-int4-awq"])
def test_damaged_awq_exports_fail_by_their_numbers(name, tmp_path):
    report = trtllm_qwen35.smoke(made(name), against=base_of(name, tmp_path))
    assert errors(report) == ["export-differs"] and report.comparison.parts_at.startswith("model.layers.")


def test_figures_are_those_of_the_oracles_logits():
    export, base = made("dense-vlm-recipe"), made(BASE)
    (ids, actual), (same_ids, wanted) = expected(export), expected(base)
    assert torch.equal(ids, same_ids)
    model, original = (Reference(trtllm_qwen35.open_checkpoint(folder)) for folder in (export, base))
    measure({model: (figures := Figures())}, original, pack(ids.tolist()))
    kl, top1, loss = (sum(values) / len(values) for values in (figures.kl, figures.same_best, figures.loss))
    assert loss == pytest.approx(
        torch.nn.functional.cross_entropy(actual[0, :-1], ids[0, 1:]).item(), rel=1e-4
    )
    q, p = actual[0].log_softmax(-1), wanted[0].log_softmax(-1)
    assert kl == pytest.approx(
        torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean").item(), rel=1e-3
    )
    assert top1 == pytest.approx((q.argmax(-1) == p.argmax(-1)).float().mean().item()) and top1 < 1


@pytest.mark.parametrize(
    ("fault", "module"),
    [
        (faults.dropped_scale, "model.layers.1.mlp"),
        (faults.skipped_reduction, "model.layers.3.mlp"),
        (faults.no_final_offset, "lm_head"),
    ],
)
def test_the_module_where_they_part_is_named(fault, module, tmp_path):
    report = trtllm_qwen35.smoke(
        edited(made("dense-vlm-nvfp4-mlp"), tmp_path, tensors=fault), against=made(BASE)
    )
    assert (errors(report), report.comparison.parts_at) == (["export-differs"], module)
    assert module in report.findings[0].message


def test_a_model_that_suffers_from_honest_rounding_is_a_warning(tmp_path):
    def sharpen(tensors):
        tensors["lm_head.weight"] = tensors["lm_head.weight"] * 64

    export = edited(made("dense-vlm-nvfp4-kv"), tmp_path / "export", tensors=sharpen)
    report = trtllm_qwen35.smoke(export, against=edited(made(BASE), tmp_path / "base", tensors=sharpen))
    assert (report.ok, codes(report)) == (True, ["export-lossy"])


def test_the_users_text_is_scored(tmp_path):
    file, text = (
        tmp_path / "text.txt",
        "The river rose in the night, and by morning the road was gone.\n" * 40,
    )
    reports = []
    for saved in (text, "\ufeff" + text.replace("\n", "\r\n")):
        file.write_bytes(saved.encode())
        reports.append(trtllm_qwen35.smoke(made("dense-text-fp8"), against=made(BASE), text=file))
    found = reports[0].comparison
    assert found == reports[1].comparison and found.tokens == len(tokenizer_of(made(BASE)).encode(text))
    assert found.kl_interval[0] < found.kl < found.kl_interval[1] and found.kl < found.kl_tail
    for unusable, code in ((text.encode("utf-16"), "option-invalid"), (b"Hi", "too-few-tokens")):
        file.write_bytes(unusable)
        assert errors(trtllm_qwen35.smoke(made("dense-text-fp8"), against=made(BASE), text=file)) == [code]


def test_tolerance_moves_the_limits():
    assert not trtllm_qwen35.smoke(made("dense-text-fp8"), against=made(BASE), tolerance=0.2).ok


def test_what_cannot_be_compared(tmp_path):
    def refused(export, **options):
        return errors(trtllm_qwen35.smoke(export, **{"against": made(BASE), **options}))

    assert refused(made("dense-text-fp8-block")) == ["base-mismatch"]
    assert refused(made(BASE), against=tmp_path / "absent") == ["checkpoint-not-found"]
    assert (
        refused(made(BASE), against="") == refused(made(BASE), tolerance=float("nan")) == ["option-invalid"]
    )
    spoiled = edited(made(BASE), tmp_path, tensors=lambda t: t["lm_head.weight"][5].fill_(torch.nan))
    assert refused(spoiled) == ["logits-not-finite"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "status"), [("dense-vlm-nvfp4-mlp", 0), ("dense-text-nvfp4-awq", 1)])
def test_the_example_gate(name, status, monkeypatch):
    monkeypatch.setenv("EXPORT", str(made(name)))
    monkeypatch.setenv("BASE", str(made(BASE)))
    command = [sys.executable, "-m", "pytest", "-q", str(REPOSITORY / "examples" / "test_export.py")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status and ("export-differs" if status else "1 passed") in result.stdout
