import pytest

from tests.fixtures import edited, made, shared
from trtllm_qwen35 import Qwen35Error, open_checkpoint
from trtllm_qwen35.checks import check_plan
from trtllm_qwen35.engines.selection import make_plan
from trtllm_qwen35.findings import Severity
from trtllm_qwen35.formats import PLAIN
from trtllm_qwen35.hosts.gpus import Gpu
from trtllm_qwen35.hosts.options.values import Backend, Options
from trtllm_qwen35.planning.choice import Provider
from trtllm_qwen35.planning.target import Switches, Target


def plan_of(folder, sm=120, **options):
    return make_plan(
        open_checkpoint(folder), Target(Backend.PYTORCH, Gpu("a GPU", sm, 32 << 30), Options(**options))
    )


def module_of(plan, suffix):
    return next(module for module in plan.modules if module.name.endswith(suffix))


def errors_of(plan):
    return {finding.code: finding for finding in check_plan(plan) if finding.severity is Severity.ERROR}


@pytest.mark.parametrize(
    "name", ["dense-vlm-fp8-mo042", "dense-vlm-nvfp4-mo042", "dense-vlm-fp8-block-mo042"]
)
def test_the_host_has_a_kernel_for_all_but_the_tiny_projection(name):
    plan = plan_of(shared(name), sm=100)
    assert {module.name.rpartition(".")[2] for module in plan.modules_of(Provider.HUMMING)} == {"in_proj_ba"}


def test_kernel_limits_apply_to_each_ranks_share():
    # The shared expert is 192 wide: a quarter of that is no multiple of 32.
    providers = [
        module_of(plan_of(made("moe-text-nvfp4"), tp_size=n), "shared_expert.down_proj").kernel.provider
        for n in (2, 4)
    ]
    assert providers == [Provider.HOST, Provider.HUMMING]


@pytest.mark.parametrize(
    ("sm", "switches", "mlp", "head"),
    [
        (120, {}, "Humming NVFP4", "Humming NVFP4"),
        (120, {"W4A4": "1"}, "host NVFP4", "Humming NVFP4"),
        (90, {"W4A4": "1"}, "Humming NVFP4", "Humming NVFP4"),
        (120, {"W4A4": "1", "HUMMING": "0"}, "host NVFP4", "dequantized"),
        (120, {"HUMMING": "0"}, "dequantized", "dequantized"),
    ],
)
def test_the_hosts_kernel_comes_first_then_humming_then_dequantizing(monkeypatch, sm, switches, mlp, head):
    for name, value in switches.items():
        monkeypatch.setenv(f"TRTLLM_QWEN35_{name}", value)
    plan = plan_of(made("dense-vlm-recipe"), sm)
    modules = [module_of(plan, name) for name in ("gate_up_proj", "lm_head", "qkv_proj")]
    assert [module.kernel.label for module in modules] == [mlp, head, "host FP8"]
    assert ("w4a4" in [finding.code for finding in check_plan(plan)]) == (mlp == "host NVFP4")


def test_an_fp8_mlp_needs_no_work_for_its_two_scales():
    plan = plan_of(made("dense-text-fp8"))
    assert module_of(plan, "gate_up_proj").output_factors == ()
    assert len(set(module_of(plan, "qkv_proj").output_factors)) == 3


def test_nvfp4_siblings_that_share_their_scale_need_no_work():
    assert not any(module.output_factors for module in plan_of(made("dense-vlm-nvfp4-kv")).modules)


def test_parts_in_different_formats_are_dequantized_together(tmp_path):
    def unquantize_k(tensors):
        stem = "model.layers.3.self_attn.k_proj"
        tensors[f"{stem}.weight"] = tensors[f"{stem}.weight"].bfloat16() * tensors.pop(f"{stem}.weight_scale")

    module = module_of(plan_of(edited(made("dense-text-fp8"), tmp_path, tensors=unquantize_k)), "qkv_proj")
    assert module.runs_as is PLAIN and "different formats" in module.why_dequantized


def test_awq_from_a_later_modelopt_is_only_doubted(tmp_path):
    folder = edited(
        made("dense-text-nvfp4-awq"), tmp_path, quant=lambda q: q["producer"].update(version="0.50.0")
    )
    assert errors_of(plan_of(folder)) == {}
    assert "awq-unverified" in [finding.code for finding in check_plan(plan_of(folder))]


def test_parallel_sizes_that_work_are_listed():
    assert (
        errors_of(plan_of(made("dense-text-fp8"), tp_size=3))["parallel-size"].fix
        == "tensor_parallel_size: 2; or tensor_parallel_size: 1"
    )


def test_a_layer_pattern_that_the_hosts_cache_would_misread(tmp_path):
    def swap_layers(tensors):
        for name in [name for name in tensors if ".layers.3." in name or ".layers.0." in name]:
            tensors[name.replace(".layers.3.", ".layers.x.").replace(".layers.0.", ".layers.y.")] = (
                tensors.pop(name)
            )
        for name in [name for name in tensors if ".layers.x." in name or ".layers.y." in name]:
            tensors[name.replace(".layers.x.", ".layers.0.").replace(".layers.y.", ".layers.3.")] = (
                tensors.pop(name)
            )

    folder = edited(made("dense-text-fp8"), tmp_path, lambda c: c["layer_types"].reverse(), swap_layers)
    assert list(errors_of(plan_of(folder))) == ["geometry-unsupported"]


def test_a_mistyped_switch_is_not_taken_for_off(monkeypatch):
    monkeypatch.setenv("TRTLLM_QWEN35_W4A4", "ture")
    with pytest.raises(Qwen35Error, match="TRTLLM_QWEN35_W4A4"):
        Switches.from_environment()
