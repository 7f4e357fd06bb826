"""The embedded engine as it runs on Volta. The tensors are on the CPU; the plan is the GPU's."""

import inspect
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.cli.conftest import cli
from tests.fixtures import NAMES, expected, made, relative_error
from trtllm_qwen35 import Qwen35Error, load_model, open_checkpoint
from trtllm_qwen35.engines.embedded import checks as embedded
from trtllm_qwen35.engines.embedded.runtime import placement
from trtllm_qwen35.engines.embedded.runtime.model import check_checkpoint, load_on
from trtllm_qwen35.engines.embedded.runtime.placement import Devices
from trtllm_qwen35.engines.embedded.spreading import spread
from trtllm_qwen35.formats import INT4, NVFP4, PLAIN
from trtllm_qwen35.hosts.gpus import Gpu
from trtllm_qwen35.layers.decoding import DecodingLinear

from .checkpoints import OTHERS, other

__all__ = ["cli"]
CPU, META = torch.device("cpu"), torch.device("meta")
QUICK = (
    "dense-vlm-recipe",
    "moe-text-nvfp4",
    "dense-vlm-qwen_fp8",
    "dense-vlm-awq",
    "dense-text-gptq_act_order",
)
QUANTIZED = [name for name in (*NAMES, *OTHERS) if not name.endswith("bf16")]


def small_v100(folder):
    """One with room for this model as it is stored, but not decoded."""
    return Gpu("V100", 70, int(1.1 * sum(open_checkpoint(folder).bytes_by_format().values())))


class Dtypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen, self.namespaces = set(), set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.seen |= {value.dtype for value in tree_leaves((args, result)) if isinstance(value, torch.Tensor)}
        self.namespaces.add(function.namespace)
        assert "grouped_mm" not in str(function) and "scaled_mm" not in str(function)
        return result


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in QUANTIZED]
)
@torch.no_grad()
def test_packed_weights_in_float16(monkeypatch, name):
    monkeypatch.setenv("TRTLLM_QWEN35_FORCE", "1")  # for ModelOpt's AWQ exports
    folder = other(name) if name in OTHERS else made(name)
    ids, logits = expected(folder)
    devices = Devices((CPU,), gpu=small_v100(folder))
    assert (load_on(folder, torch.float32, devices)(ids).logits - logits).abs().max() < 1e-4

    model = load_on(folder, "auto", devices)
    with Dtypes() as watched:
        actual = model(ids).logits
    assert actual.dtype == torch.float16 and torch.bfloat16 not in watched.seen
    assert watched.namespaces <= {"aten", "prim"}
    # Float16 keeps 11 bits. The median leaves out a token whose experts a rounding changed.
    assert ((actual - logits).norm(dim=-1) / logits.norm(dim=-1)).median() < 4 * 2**-11
    assert "moe" in name or relative_error(actual, logits) < 4 * 2**-11

    packed = [module for module in model.modules() if isinstance(module, DecodingLinear)]
    assert len(packed) == sum(p.format is not PLAIN for p in open_checkpoint(folder).all_linears())
    if four_bit := [module for module in packed if module.stored.format in (NVFP4, INT4)]:
        held = sum(t.nbytes for module in four_bit for t in (*module.buffers(), *module.parameters()))
        assert held < 0.4 * sum(2 * module.in_features * module.out_features for module in four_bit)


def test_packed_weights_generate_the_oracles_reply():
    folder = made("dense-vlm-recipe")
    reply = json.loads((folder / "oracle/reply.json").read_text())
    model = load_on(folder, "auto", Devices((CPU,), gpu=small_v100(folder)))
    tokens = model.generate(torch.tensor([reply["prompt_ids"]]), max_new_tokens=6, do_sample=False)
    assert tokens[0, -6:].tolist() == reply["token_ids"]


def test_weights_are_decoded_once_where_that_fits_and_refused_where_nothing_does():
    checkpoint = open_checkpoint(made("dense-vlm-recipe"))
    plan, _ = check_checkpoint(checkpoint, gpu=Gpu("V100", 70, 16 << 30))
    assert plan.dtype == "float16" and {spec.runs_as for spec in plan.modules} == {PLAIN}
    with pytest.raises(Qwen35Error, match="weights-too-large"):
        check_checkpoint(checkpoint, gpu=Gpu("V100", 70, 1000))


@pytest.mark.parametrize(
    ("free", "devices"),
    [
        ([1000, 1000], [0] * 8),
        ([100, 100, 100], [0, 0, 0, 1, 1, 1, 1, 1]),
        ([30, 100], [1] * 8),
        ([40, 40, 40], [0, 1, 1, 1, 1, 2, 2, 2]),
    ],
)
def test_layers_go_to_as_few_devices_as_will_do(free, devices):
    assert spread(20, [10] * 8, free) == devices


def test_cuda_means_every_visible_gpu(monkeypatch):
    cards = [SimpleNamespace(name="A10", major=8, minor=6), SimpleNamespace(name="T4", major=7, minor=5)]
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (10 + index, 20))
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    assert placement.find_devices("cuda").gpu == Gpu("2 x T4", 75, 21)
    assert placement.find_devices("cuda:0") == Devices((torch.device("cuda:0"),), (10,), Gpu("A10", 86, 10))


@torch.no_grad()
def test_activations_follow_the_layers_to_a_second_device():
    """The meta device stands in for it: it raises on a tensor from another, but has no values to return."""
    folder = made("dense-text-fp8")
    gpu = small_v100(folder)
    model = load_on(folder, "auto", Devices((CPU, META), (gpu.memory_bytes // 2,) * 2, gpu))
    held = [{t.device for t in (*layer.parameters(), *layer.buffers())} for layer in model.model.layers]
    assert held == [{CPU}, {CPU}, {META}, {META}] and model.lm_head.weight.device == CPU
    arrived = []

    def back_to_the_cpu(_module, _args, output):
        arrived.append(output.device)
        return torch.zeros(output.shape, dtype=output.dtype)

    model.model.layers[-1].register_forward_hook(back_to_the_cpu)
    cache = model(torch.tensor([[1, 2, 3]]), use_cache=True).past_key_values
    model(torch.tensor([[4]]), past_key_values=cache)
    assert arrived == [META, META]
    assert len(model.model.norm._forward_pre_hooks) == 1


@pytest.mark.skipif(not hasattr(transformers, "Qwen3_5ForCausalLM"), reason="Transformers 4")
def test_installed_triton_kernels_are_not_used(tmp_path):
    (tmp_path / "fla/ops").mkdir(parents=True)
    for package in ("fla", "fla/ops"):
        (tmp_path / package / "__init__.py").touch()
    kernel = "def chunk_gated_delta_rule(*args, **kwargs): raise SystemExit('Triton ran')\n"
    (tmp_path / "fla/ops/gated_delta_rule.py").write_text(kernel)
    code = f"""
import torch
from transformers.integrations import hub_kernels
getattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {{}}).clear()  # so that it takes the CPU for a GPU
from trtllm_qwen35.engines.embedded.runtime.model import Devices, Gpu, load_on
for sm in (80, 70):
    devices = Devices((torch.device("cpu"),), gpu=Gpu("", sm, 2**30))
    model = load_on({str(made("dense-text-fp8"))!r}, "auto", devices)
    try:
        print(model(torch.tensor([[1, 2]])).logits.dtype)
    except SystemExit as stopped:
        print(stopped)
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "TRTLLM_QWEN35_HUMMING": "0"}
    child = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert child.stdout.splitlines() == ["Triton ran", "torch.float16"], child.stderr


def test_where_layers_choose_their_kernels_when_built(monkeypatch):
    modeling = inspect.getmodule(type(load_model(made("dense-text-fp8"))))
    if not hasattr(modeling, "FusedRMSNormGated"):
        pytest.skip("this Transformers chooses with decorators")
    for name in ("FusedRMSNormGated", "chunk_gated_delta_rule", "causal_conv1d_fn"):
        monkeypatch.setattr(modeling, name, lambda *_, **__: pytest.fail("a kernel for Ampere ran"))
    model = load_on(made("dense-text-fp8"), "auto", Devices((CPU,), gpu=Gpu("V100", 70, 2**30)))
    assert model(torch.tensor([[1, 2]])).logits.isfinite().all()


@pytest.mark.parametrize(
    ("built", "lacks"),
    [
        ("sm_75 sm_80 sm_120 compute_120", True),
        ("", True),
        ("sm_50 sm_70 sm_90", False),
        ("compute_60", False),
    ],
)
def test_check_on_a_v100(cli, monkeypatch, built, lacks):
    monkeypatch.setattr(embedded, "torch_architectures", lambda: built)
    result = cli("check", made("dense-vlm-recipe"), "--gpu", "v100")
    assert result.exit_code == 0
    assert all(word in result.output for word in ("float16", "correct but slow", "--backend llama.cpp"))
    assert "bfloat16" not in result.output
    assert ("torch-lacks-gpu" in result.output) == lacks
