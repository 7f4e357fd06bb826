"""Humming's real kernels, against our exact decoder and each quantizer's own oracle."""

import humming.ops
import pytest
import torch

from benchmarks.synthetic import MODELS, write_model
from tests.fixtures import expected
from tests.humming.support import PACKED, folder_of
from trtllm_qwen35 import open_checkpoint
from trtllm_qwen35.engines.embedded.runtime.model import load_on
from trtllm_qwen35.engines.embedded.runtime.placement import find_devices
from trtllm_qwen35.engines.selection import make_plan
from trtllm_qwen35.hosts.options.values import Backend, Options
from trtllm_qwen35.layers.humming import verified
from trtllm_qwen35.layers.humming.modules import humming_module, load_humming
from trtllm_qwen35.layers.humming.verification import disagreement, fault_of
from trtllm_qwen35.planning.choice import Provider
from trtllm_qwen35.planning.humming import gemm_specs
from trtllm_qwen35.planning.modules import ParallelStyle
from trtllm_qwen35.planning.target import Target
from trtllm_qwen35.weights.reader import Reader

from .conftest import ON_GPU

# Between them: every format, with and without zero points, as linears and as experts.
EACH_FORMAT = (
    "moe-vlm-recipe",
    "moe-text-fp8",
    "dense-text-fp8-channel",
    "moe-vlm-qwen_fp8",
    "moe-text-awq",
    "dense-text-gptq",
)
DTYPES = ("bfloat16", "float16")


def on_gpu(*values):
    return pytest.param(*values, "gpu", marks=ON_GPU)


def plan_on(devices, folder, dtype="auto"):
    if dtype == "bfloat16" and devices.gpu.sm < 80:
        pytest.skip("Turing has no BF16")
    return make_plan(open_checkpoint(folder), Target(Backend.TRANSFORMERS, devices.gpu, Options(dtype=dtype)))


def each_shape(plan):
    modules = {gemm_specs(module): module for module in plan.modules_of(Provider.HUMMING)}
    assert modules
    return modules.values()


def assert_agrees_with_the_decoder(plan, device):
    faults = {module.name: fault_of(plan, module, device) for module in each_shape(plan)}
    assert not any(faults.values()), faults


@pytest.mark.parametrize(
    ("name", "dtype", "devices"),
    [
        *(on_gpu(name, dtype) for name in EACH_FORMAT for dtype in DTYPES),
        ("moe-text-awq", "float16", "stand-in"),
    ],
    indirect=["devices"],
)
def test_every_format_at_every_batch_range(devices, name, dtype):
    assert_agrees_with_the_decoder(plan_on(devices, folder_of(name), dtype), devices.all[0])


@pytest.mark.parametrize(("model", "devices"), [on_gpu(model) for model in MODELS], indirect=["devices"])
def test_the_released_models_shapes(devices, model, tmp_path):
    folder = write_model(model, tmp_path / model, num_hidden_layers=4)
    assert_agrees_with_the_decoder(plan_on(devices, folder), devices.all[0])


@pytest.mark.parametrize(
    ("name", "devices"), [*map(on_gpu, PACKED), ("moe-vlm-recipe", "stand-in")], indirect=["devices"]
)
@torch.no_grad()
def test_the_embedded_engine_matches_the_oracle(devices, name, caplog):
    ids, logits = expected(folder_of(name))
    actual = load_on(folder_of(name), torch.float16, devices)(ids.to(devices.all[0])).logits.cpu()
    assert "kernel-rejected" not in caplog.text
    # Float16 keeps 11 bits. The median leaves out a token whose experts a rounding changed.
    assert ((actual - logits).norm(dim=-1) / logits.norm(dim=-1)).median() < 4 * 2**-11


def test_the_check_at_load_catches_a_wrong_kernel(devices, monkeypatch):
    plan, right = plan_on(devices, folder_of("moe-vlm-recipe")), humming.ops.humming_gemm
    assert verified(plan, lambda _: devices.all[0]) is plan
    monkeypatch.setattr(humming.ops, "humming_gemm", lambda **call: right(**call) * 1.05)
    assert not verified(plan, lambda _: devices.all[0]).modules_of(Provider.HUMMING)


def _layer_and_inputs(plan, module, device, tokens):
    """The layer, and a function that draws new inputs for it."""
    config, dtype = plan.checkpoint.config, getattr(torch, plan.dtype)

    def draw():
        x = torch.randn(tokens, gemm_specs(module)[0].columns, dtype=dtype, device=device)
        if module.style is not ParallelStyle.EXPERTS:
            return (x,)
        scores, chosen = torch.randn(tokens, config.num_experts, device=device).topk(
            config.num_experts_per_tok
        )
        return x, chosen, scores.softmax(-1)

    return load_humming(humming_module(module), plan, module, Reader(), device), draw


@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.parametrize("name", [pytest.param(name, marks=ON_GPU) for name in EACH_FORMAT])
@torch.no_grad()
def test_a_cuda_graph_replays_with_new_inputs_and_routing(name, tokens):
    """The check at load is the only run before the capture, as in a server."""
    devices = find_devices("cuda:0")
    plan = verified(plan_on(devices, folder_of(name)), lambda _: devices.all[0])
    for module in each_shape(plan):
        layer, draw = _layer_and_inputs(plan, module, devices.all[0], tokens)
        inputs, graph = draw(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = layer(*inputs)
        for _ in range(3):
            for held, new in zip(inputs, draw(), strict=True):
                held.copy_(new)
            graph.replay()
            assert not disagreement(outputs, layer(*inputs).float()), module.name
