"""The embedded engine with packed weights, against each quantizer's own oracle."""

import pytest
import torch

from tests.fixtures import expected
from trtllm_qwen35 import open_checkpoint
from trtllm_qwen35.formats import PLAIN
from trtllm_qwen35.layers.humming import HummingExperts, HummingLinear

from .support import PACKED, embedded_model, folder_of

QUICK = (
    "dense-vlm-recipe",
    "moe-vlm-recipe",
    "dense-text-fp8-channel",
    "moe-vlm-qwen_fp8",
    "moe-text-awq",
    "dense-text-gptq",
    "moe-text-ct_nvfp4",
)


def count_packed(model):
    linears = sum(isinstance(module, HummingLinear) for module in model.modules())
    layers = sum(isinstance(module, HummingExperts) for module in model.modules())
    return linears + 3 * layers * getattr(model.config, "num_experts", 0)


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in PACKED]
)
@torch.no_grad()
def test_packed_weights_match_the_oracle(stand_in, name):
    stand_in(86)
    ids, logits = expected(folder_of(name))
    model = embedded_model(name, torch.float32)
    assert (model(ids).logits - logits).abs().max() < 1e-4
    stored = open_checkpoint(folder_of(name)).all_linears()
    assert count_packed(model) == sum(linear.format is not PLAIN for linear in stored)


@pytest.mark.parametrize("name", ["dense-vlm-recipe", "moe-text-awq", "dense-vlm-qwen_fp8"])
@torch.no_grad()
def test_turing_runs_in_float16(stand_in, name):
    stand_in(75)
    ids, logits = expected(folder_of(name))
    model = embedded_model(name, "auto", sm=75)
    actual = model(ids).logits
    assert actual.dtype == torch.float16 and count_packed(model)
    # Float16 keeps 11 bits. The median leaves out a token whose experts a rounding changed.
    assert ((actual - logits).norm(dim=-1) / logits.norm(dim=-1)).median() < 4 * 2**-11


def test_float32_and_the_switch_leave_humming_out(monkeypatch):
    assert not count_packed(embedded_model("dense-vlm-recipe", torch.float32))
    monkeypatch.setenv("TRTLLM_QWEN35_HUMMING", "0")
    assert not count_packed(embedded_model("dense-vlm-recipe", "auto"))
