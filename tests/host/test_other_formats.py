"""Other quantizers' files on the host: what stays quantized, and that it stays exact."""

import pytest
import torch

from tests.fixtures import edited, expected, read_tensors
from tests.formats.checkpoints import other
from tests.host.autodeploy.scenarios import examined
from tests.host.scenarios import HUMMING, errors_and_dtypes, errors_of, within
from tests.reference import transformers_logits

FP8, FP4, FP4_EXPERTS, INT4, PLAIN = torch.float8_e4m3fn, torch.uint8, torch.int64, torch.int8, torch.float32
ATTENTION = ["linear_attn.in_proj_qkvz", "linear_attn.out_proj", "self_attn.qkv_proj", "self_attn.o_proj"]
MLP = ["mlp.gate_up_proj", "mlp.down_proj"]


def kept(dtype, modules=(*ATTENTION, *MLP)):
    return dict.fromkeys(modules, dtype)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "sm", "dtypes"),
    [
        ("moe-vlm-qwen_fp8", 90, kept(FP8, [*ATTENTION, "mlp.experts"])),
        slow("dense-vlm-qwen_fp8", 120, kept(HUMMING)),
        ("dense-vlm-ct_nvfp4", 120, kept(FP4)),
        ("moe-text-ct_nvfp4", 120, kept(FP4, ATTENTION) | {"mlp.experts": FP4_EXPERTS}),
        ("dense-vlm-ct_mixed", 120, kept(FP8, ATTENTION) | kept(FP4, MLP) | {"lm_head": HUMMING}),
        slow("dense-text-ct_fp8", 89, kept(FP8)),
        slow("dense-vlm-ct_fp8_dynamic", 90, kept(FP8)),
        slow("dense-text-ct_fp8_block", 90, kept(FP8)),
        slow("dense-text-ct_nvfp4a16", 120, kept(HUMMING)),
        ("dense-text-ct_int4", 90, kept(INT4)),
        ("dense-vlm-awq", 86, kept(INT4)),
        slow("dense-vlm-awq", 120, kept(HUMMING)),
        slow("dense-text-gptq", 80, kept(INT4)),
        ("dense-text-gptq_act_order", 80, kept(PLAIN)),
        slow("moe-text-ct_int4_asym", 89, kept(INT4, ATTENTION) | {"mlp.experts": HUMMING}),
        slow("moe-vlm-gptq", 80, kept(INT4, ATTENTION) | {"mlp.experts": HUMMING}),
    ],
)
def test_pytorch_backend(host, name, sm, dtypes):
    errors, found = host.call(errors_and_dtypes, other(name), *expected(other(name)), rig={"sm": sm})
    assert within(errors), errors
    assert {module: found[module] for module in dtypes} == dtypes


def test_int4_in_bf16(host):
    folder = other("dense-vlm-awq")
    errors = host.call(errors_of, folder, *expected(folder), rig={"sm": 80}, dtype="auto")
    assert within(errors, 0.03), errors


def test_weight_only_nvfp4_with_divisors_and_the_w4a4_switch(host):
    folder = other("dense-text-ct_nvfp4a16")
    errors, found = host.call(errors_and_dtypes, folder, *expected(folder), env={"TRTLLM_QWEN35_W4A4": "1"})
    assert within(errors) and found["mlp.down_proj"] == FP4, errors


def test_a_factor_is_never_folded_from_a_multiplier_into_a_divisor(host, tmp_path):
    def fp8_gate_and_up(tensors):
        for name in [name for name in tensors if "gate_proj" in name or "up_proj" in name]:
            del tensors[name]
        fp8 = read_tensors(other("dense-text-ct_fp8"))
        tensors.update({name: fp8[name] for name in fp8 if "gate_proj" in name or "up_proj" in name})

    folder = edited(other("dense-vlm-ct_nvfp4"), tmp_path, tensors=fp8_gate_and_up)
    errors = host.call(errors_of, folder, *transformers_logits(folder))
    assert within(errors), errors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sm", "dtype"),
    [("dense-vlm-awq", 80, INT4), ("dense-vlm-ct_nvfp4", 120, FP4), ("dense-vlm-qwen_fp8", 90, FP8)],
)
def test_two_ranks(two_ranks, name, sm, dtype):
    options = {"rig": {"sm": sm}, "tensor_parallel_size": 2}
    for errors, found in two_ranks.call(errors_and_dtypes, other(name), *expected(other(name)), **options):
        assert within(errors), errors
        # A rank's one KV head is 64 rows here, which is half an FP8 block.
        assert (
            found.items() >= (kept(dtype) | ({"self_attn.qkv_proj": HUMMING} if dtype is FP8 else {})).items()
        )


@pytest.mark.parametrize(
    ("name", "dtypes"),
    [
        ("moe-text-ct_nvfp4", {"experts": FP4, "q_proj": FP4}),
        slow("dense-text-ct_fp8", {"up_proj": FP8}),
        slow("dense-vlm-ct_mixed", {"up_proj": FP4, "q_proj": HUMMING}),
        slow("dense-vlm-qwen_fp8", {"up_proj": HUMMING}),
        slow("dense-vlm-awq", {"up_proj": HUMMING}),
        slow("moe-vlm-gptq", {"experts": HUMMING}),
    ],
)
def test_autodeploy(host, name, dtypes):
    errors, found, _ = host.call(examined, other(name), *expected(other(name)), whole=False)
    assert within(errors), errors
    assert found.items() >= dtypes.items()
