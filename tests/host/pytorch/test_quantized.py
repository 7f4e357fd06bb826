"""What stays quantized on the host, and that it stays exact."""

from collections import Counter
from unittest import mock

import pytest
import torch

from tests.fixtures import edited, expected, made, read_tensors
from tests.host.scenarios import HUMMING, NO_HUMMING, errors_and_dtypes, errors_of, loaded, within
from tests.reference import transformers_logits

FP8, FP4, FP4_EXPERTS, PLAIN = torch.float8_e4m3fn, torch.uint8, torch.int64, torch.float32
W4A4 = {"TRTLLM_QWEN35_W4A4": "1"}
LINEARS = ["linear_attn.in_proj_qkvz", "linear_attn.out_proj", "self_attn.qkv_proj", "self_attn.o_proj"]
MLP = ["mlp.gate_up_proj", "mlp.down_proj"]


@pytest.mark.parametrize(
    ("name", "sm", "modules", "dtype"),
    [
        ("dense-vlm-nvfp4-kv", 120, LINEARS + MLP, FP4),
        ("dense-vlm-nvfp4-kv", 90, LINEARS + MLP, HUMMING),
        ("dense-text-fp8", 89, LINEARS + MLP, FP8),
        ("dense-text-fp8", 86, LINEARS + MLP, HUMMING),
        ("dense-text-fp8-channel", 120, LINEARS + MLP, FP8),
        ("dense-text-fp8-channel", 100, LINEARS + MLP, HUMMING),
        ("dense-text-fp8-block", 90, LINEARS + MLP, FP8),
        ("dense-text-fp8-block", 100, LINEARS + MLP, FP8),
        ("dense-text-fp8-block", 120, LINEARS + MLP, HUMMING),
        ("moe-text-nvfp4", 120, ["mlp.experts"], FP4_EXPERTS),
        ("moe-text-fp8", 120, ["mlp.experts", "mlp.shared_expert.gate_up_proj"], FP8),
        ("dense-vlm-recipe", 120, [*MLP, "lm_head"], HUMMING),
    ],
)
def test_what_the_gpu_can_run_stays_quantized(host, name, sm, modules, dtype):
    errors, dtypes = host.call(errors_and_dtypes, made(name), *expected(made(name)), rig={"sm": sm})
    assert within(errors), errors
    assert {module: dtypes[module] for module in modules} == dict.fromkeys(modules, dtype)


def _parameter_bytes(folder, names):
    with loaded(folder, dtype="auto") as engine:
        return [engine.model.get_parameter(name).view(torch.uint8).clone() for name in names]


def test_fp8_with_differing_scales_is_fused_without_touching_a_byte(host):
    folder = made("dense-text-fp8")
    stored = read_tensors(folder)
    groups = {
        "model.layers.3.self_attn.qkv_proj": ["q_proj", "k_proj", "v_proj"],
        "model.layers.0.mlp.gate_up_proj": ["gate_proj", "up_proj"],
        "model.layers.0.linear_attn.in_proj_qkvz": ["in_proj_qkv", "in_proj_z"],
    }
    held = host.call(_parameter_bytes, folder, [f"{name}.weight" for name in groups])
    for (fused, parts), weight in zip(groups.items(), held, strict=True):
        names = [f"{fused.rpartition('.')[0]}.{part}" for part in parts]
        assert len({stored[f"{name}.weight_scale"].item() for name in names}) == len(parts)
        rows = torch.cat([stored[f"{name}.weight"].view(torch.uint8) for name in names])
        assert sorted(weight.tolist()) == sorted(rows.tolist())


@pytest.mark.parametrize(
    ("name", "scale"),
    [
        ("moe-text-nvfp4", "weight_scale_2"),
        ("moe-text-fp8", "weight_scale"),
        ("dense-vlm-nvfp4-kv", "weight_scale_2"),
    ],
)
def test_siblings_whose_scales_differ_severalfold(host, tmp_path, name, scale):
    def spread(tensors):
        for key in tensors:
            module, _, leaf = key.rpartition(".")
            if leaf in (scale, "input_scale") and module.endswith(("up_proj", "in_proj_z", "v_proj")):
                tensors[key] = tensors[key] * 3

    folder = edited(made(name), tmp_path, tensors=spread)
    errors, dtypes = host.call(errors_and_dtypes, folder, *transformers_logits(folder))
    assert within(errors), errors
    assert dtypes["linear_attn.in_proj_qkvz"] != PLAIN and dtypes.get("mlp.experts") != PLAIN


def test_the_log_says_what_is_dequantized_and_its_size(host):
    host.call(
        errors_of, made("dense-vlm-recipe"), *expected(made("dense-vlm-recipe")), dtype="auto", env=NO_HUMMING
    )
    # Four layers of three [192, 128] weights, in BF16.
    (line,) = [line for line in host.output.splitlines() if "weight-only NVFP4 kernel" in line]
    assert "to 576.0 KiB: mlp.gate_up_proj, mlp.down_proj" in line
    assert "TRTLLM_QWEN35_W4A4=1" in host.output


@pytest.mark.parametrize("name", ["dense-vlm-recipe", "dense-vlm-nvfp4-mlp-wo"])
def test_w4a4_keeps_weight_only_linears_packed(host, name):
    errors, dtypes = host.call(errors_and_dtypes, made(name), *expected(made(name)), env=W4A4)
    assert within(errors), errors
    assert [dtypes[module] for module in MLP] == [FP4, FP4]
    assert "warning[w4a4]" in host.output


def test_w4a4_leaves_experts_without_activation_scales_to_humming(host):
    folder = made("moe-vlm-recipe")
    errors, dtypes = host.call(errors_and_dtypes, folder, *expected(folder), env=W4A4)
    assert within(errors), errors
    assert (dtypes["mlp.experts"], dtypes["mlp.shared_expert.down_proj"]) == (HUMMING, FP4)


@pytest.mark.parametrize(("env", "dtype"), [({}, HUMMING), (NO_HUMMING, PLAIN), (W4A4, FP4_EXPERTS)])
def test_experts_labelled_weight_only_use_their_activation_scales_with_w4a4(host, tmp_path, env, dtype):
    folder = edited(
        made("moe-text-nvfp4"), tmp_path, quant=lambda q: q["quantization"].update(quant_algo="W4A16_NVFP4")
    )
    errors, dtypes = host.call(errors_and_dtypes, folder, *expected(folder), env=env)
    assert within(errors), errors
    assert dtypes["mlp.experts"] == dtype


def test_run_time_scales_round_no_worse_than_calibrated_ones(host, tmp_path):
    source = made("dense-vlm-nvfp4-mlp")

    def drop_input_scales(tensors):
        for name in [name for name in tensors if name.endswith("input_scale")]:
            del tensors[name]

    def error(folder):
        options = {"env": W4A4, "rig": {"round_activations": True}}
        return host.call(errors_of, folder, *expected(source), **options)["prefill"]

    calibrated = error(source)
    assert calibrated > 0.01, "activations were not rounded"
    assert error(edited(source, tmp_path / "a", tensors=drop_input_scales)) < 1.15 * calibrated


def _activation_scales(folder):
    with loaded(folder, W4A4) as engine:
        linear, seen = engine.model.model.layers[0].mlp.down_proj, []
        linear.register_forward_hook(
            lambda _, x, y: seen.append((x[0].abs().max() * linear.input_scale).item())
        )
        engine.step({0: [1, 2, 3]})
        engine.step({0: [4]})
        return seen


def test_run_time_scales_put_each_batchs_largest_activation_at_the_top_of_the_range(host):
    assert host.call(_activation_scales, made("dense-vlm-recipe")) == pytest.approx([6 * 448] * 2)


def _count_reads(folder, env):
    from trtllm_qwen35.weights.reader import Reader

    with (
        mock.patch.object(Reader, "read", autospec=True, side_effect=Reader.read) as read,
        loaded(folder, env),
    ):
        return Counter(call.args[1].name for call in read.call_args_list)


@pytest.mark.parametrize("serial", ["True", "False"])
def test_each_weight_is_read_once(host, serial):
    folder = made("moe-text-nvfp4")
    reads = host.call(_count_reads, folder, {"TRT_LLM_DISABLE_LOAD_WEIGHTS_IN_PARALLEL": serial})
    assert {reads[name] for name, tensor in read_tensors(folder).items() if tensor.dim()} == {1}
