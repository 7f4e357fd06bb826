"""The check at load: a wrong kernel is found, and replaced or refused."""

import sys
from unittest import mock

import humming.ops
import pytest
import torch

from tests.fixtures import expected
from trtllm_qwen35 import Qwen35Error
from trtllm_qwen35.layers.humming import HummingLinear, verification, verified
from trtllm_qwen35.layers.humming.gemm import gemm_for
from trtllm_qwen35.planning.choice import Provider
from trtllm_qwen35.planning.humming import gemm_specs
from trtllm_qwen35.planning.memory import RESERVE_BYTES

from . import stand_in as kernels
from .support import CPU, PACKED, embedded_model, folder_of, plan_of


def last_column(outputs, _):
    outputs[:, -1] = 0
    return outputs


def last_row(outputs, _):
    outputs[-1] = torch.nan
    return outputs


FAULTS = {
    "scaled by 5%": lambda outputs, _: outputs * 1.05,
    "rows in another order": lambda outputs, _: outputs.roll(1, 1),
    "one output missing": last_column,
    "a NaN": last_row,
    "only for long prompts": lambda outputs, call: -outputs if call["valid_shape_m"] > 400 else outputs,
    "only for one token": lambda outputs, call: -outputs if call["valid_shape_m"] == 1 else outputs,
}


def plant(monkeypatch, fault, where):
    def gemm(**call):
        outputs = kernels.gemm(**call)
        return fault(outputs, call) if where(call) else outputs

    monkeypatch.setattr(humming.ops, "humming_gemm", gemm)


def is_nvfp4(call):
    return call["weight_scale"].dtype is torch.float8_e4m3fn


def on_cpu(_name):
    return CPU


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_gets_a_finding_and_its_units_are_dequantized(stand_in, monkeypatch, caplog, fault):
    stand_in(86)
    plant(monkeypatch, FAULTS[fault], is_nvfp4)
    plan = verified(plan_of("dense-vlm-recipe", dtype="bfloat16"), on_cpu)
    assert {module.stored.name for module in plan.modules if module.dequantized} == {"NVFP4"}
    assert {module.stored.name for module in plan.modules_of(Provider.HUMMING)} == {"FP8"}
    assert "warning[kernel-rejected]: Humming's kernel for NVFP4" in caplog.text
    assert "failed its check on this GPU" in caplog.text


def test_a_kernel_that_takes_every_row_to_the_first_expert(stand_in, monkeypatch):
    stand_in(86)

    def to_the_first(_, call):
        layout = torch.full_like(call["expert_layout"], len(call["inputs"]))
        layout[0] = 0
        return kernels.gemm(**call | {"expert_layout": layout})

    plant(monkeypatch, to_the_first, lambda call: call["expert_layout"] is not None)
    plan = verified(plan_of("moe-vlm-recipe", dtype="bfloat16"), on_cpu)
    assert {module.name.rpartition(".")[2] for module in plan.modules if module.dequantized} == {"experts"}


@torch.no_grad()
def test_the_model_is_right_after_the_fallback(stand_in, monkeypatch):
    stand_in(86)
    plant(monkeypatch, FAULTS["rows in another order"], is_nvfp4)
    ids, logits = expected(folder_of("moe-vlm-recipe"))
    model = embedded_model("moe-vlm-recipe", torch.float32)
    assert (model(ids).logits - logits).abs().max() < 1e-4
    assert {m.gemm_spec.format.name for m in model.modules() if isinstance(m, HummingLinear)} == {"FP8"}


def test_a_fallback_that_cannot_fit_stops_the_load_with_both_causes(stand_in, monkeypatch):
    stand_in(86)
    needs = plan_of("dense-vlm-recipe", dtype="bfloat16").memory
    tight = RESERVE_BYTES + needs.weights + 2 * needs.per_sequence
    plan = plan_of("dense-vlm-recipe", memory=tight, dtype="bfloat16")
    assert verified(plan, on_cpu) is plan
    plant(monkeypatch, FAULTS["a NaN"], is_nvfp4)
    with pytest.raises(Qwen35Error) as refused:
        verified(plan, on_cpu)
    assert {finding.code for finding in refused.value.findings} == {"kernel-rejected", "weights-too-large"}
    assert all(finding.fix for finding in refused.value.findings)


def test_a_compiler_that_fails(stand_in, monkeypatch, caplog):
    stand_in(86)

    def fail(**_):
        raise RuntimeError("nvrtc: error: invalid value for --gpu-architecture")

    monkeypatch.setattr(humming.ops, "humming_gemm", fail)
    assert not verified(plan_of("dense-vlm-recipe"), on_cpu).modules_of(Provider.HUMMING)
    assert "can't be compiled or run: RuntimeError: nvrtc" in caplog.text


def test_humming_that_is_not_installed(monkeypatch, caplog):
    gemm_for.cache_clear()
    monkeypatch.setitem(sys.modules, "humming.schema", None)
    assert not verified(plan_of("dense-vlm-recipe"), on_cpu).modules_of(Provider.HUMMING)
    assert "ModuleNotFoundError" in caplog.text and "humming-kernels is installed" in caplog.text


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if "recipe" in n else pytest.mark.slow) for n in PACKED]
)
@pytest.mark.parametrize(("sm", "dtype"), [(86, "bfloat16"), (75, "float16")])
def test_honest_rounding_passes_and_every_kernel_is_compiled(stand_in, capsys, name, sm, dtype):
    stand_in(sm)
    kernels.compiled.clear()
    plan = plan_of(name, sm, dtype=dtype, tp_size=2)
    assert verified(plan, on_cpu) is plan
    used = {gemm_spec for module in plan.modules_of(Provider.HUMMING) for gemm_spec in gemm_specs(module)}
    assert kernels.compiled == {
        gemm_for(gemm_spec, getattr(torch, dtype), CPU).layer_config for gemm_spec in used
    }
    assert ("Compiling and checking" in capsys.readouterr().err) == bool(used)


def test_hummings_advice_to_replace_torch_is_not_passed_on(stand_in, monkeypatch, caplog):
    stand_in(120)
    failure = RuntimeError("No CUDA toolkit: pip install humming-kernels[cu13]")
    monkeypatch.setattr(verification, "gemm_for", mock.Mock(side_effect=failure))
    verification.verified(plan_of("dense-vlm-recipe"), lambda _: torch.device("cpu"))
    assert "cuda-toolkit[" in caplog.text and "[cu13]" not in caplog.text
