"""Humming's layers on each rank's share: their values, their size, and their fitness for CUDA graphs."""

import humming.ops
import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from trtllm_qwen35.hosts.options.values import Backend
from trtllm_qwen35.layers.humming import modules, ops
from trtllm_qwen35.layers.humming.gemm import Gemm
from trtllm_qwen35.layers.humming.modules import humming_module, load_humming
from trtllm_qwen35.planning.choice import Provider
from trtllm_qwen35.planning.humming import gemm_specs
from trtllm_qwen35.weights.codecs import dequantize
from trtllm_qwen35.weights.packed import ExpertShard
from trtllm_qwen35.weights.reader import Reader

from .support import CPU, plan_of


def loaded(plan, module, share=None):
    rank, shard = (0, share or ExpertShard()) if module.is_experts else (share or 0, ExpertShard())
    return load_humming(humming_module(module, shard), plan, module, Reader(), CPU, rank, shard)


def module_of(plan, suffix):
    return next(module for module in plan.modules_of(Provider.HUMMING) if module.name.endswith(suffix))


def routing(tokens, experts):
    scores, index = torch.randn(tokens, experts).topk(3)
    return index, scores.softmax(-1)


@pytest.mark.parametrize("name", ["moe-vlm-recipe", "moe-text-fp8", "moe-vlm-qwen_fp8", "moe-text-awq"])
@pytest.mark.parametrize(("tp_size", "ep_size"), [(1, 1), (2, 1), (2, 2), (4, 2)])
def test_the_ranks_experts_add_up_to_the_whole(stand_in, monkeypatch, name, tp_size, ep_size):
    stand_in(86)
    plan = plan_of(name, tp_size=tp_size, ep_size=ep_size)
    module, config = module_of(plan, "experts"), plan.checkpoint.config
    monkeypatch.setattr(modules, "EXPERT_RUN_BYTES", module.kernel.nbytes * 9 // 20)
    x, (index, weights) = torch.randn(9, config.hidden_size), routing(9, config.num_experts)
    slices = tp_size // ep_size
    shares = [
        ExpertShard(group * module.copies, rank, slices) for group in range(ep_size) for rank in range(slices)
    ]
    actual = sum(loaded(plan, module, share)(x, index, weights) for share in shares)

    decoded = [dequantize(part, Reader(), torch.float32) for part in module.parts]
    for token, row in enumerate(actual):
        whole = 0
        for expert, weight in zip(index[token].tolist(), weights[token], strict=True):
            gate, up, down = decoded[3 * expert : 3 * expert + 3]
            whole += weight * down @ (functional.silu(gate @ x[token]) * (up @ x[token]))
        assert (row - whole).norm() < 1e-5 * whole.norm()


def test_a_vocabulary_that_the_ranks_do_not_divide_is_padded(stand_in):
    stand_in(86)
    rows = plan_of("dense-vlm-recipe").checkpoint.config.vocab_size
    ranks = next(count for count in (3, 5, 7) if rows % count)
    plan = plan_of("dense-vlm-recipe", backend=Backend.AUTODEPLOY, tp_size=ranks)
    head, x = module_of(plan, "lm_head"), torch.randn(2, plan.checkpoint.config.hidden_size)
    logits = torch.cat([loaded(plan, head, rank)(x) for rank in range(ranks)], dim=1)
    assert torch.allclose(
        logits[:, :rows], x @ dequantize(head.parts[0], Reader(), torch.float32).T, atol=1e-5
    )
    assert logits.shape[1] > rows and not logits[:, rows:].any()


@pytest.mark.parametrize(
    "name", ["moe-vlm-recipe", "dense-text-fp8-channel", "moe-vlm-qwen_fp8", "moe-text-awq"]
)
def test_the_plan_counts_the_bytes_that_humming_holds(stand_in, name):
    stand_in(86)
    plan = plan_of(name, backend=Backend.AUTODEPLOY, dtype="bfloat16")
    for module in plan.modules_of(Provider.HUMMING):
        held = sum(tensor.nbytes for tensor in loaded(plan, module).parameters() if tensor.dim() > 1)
        assert held == module.kernel.nbytes, module.name


def test_experts_are_repacked_a_bounded_run_at_a_time(stand_in, monkeypatch):
    stand_in(86)
    plan = plan_of("moe-vlm-recipe")
    module, runs, prepare = module_of(plan, "experts"), [], Gemm.prepare
    monkeypatch.setattr(modules, "EXPERT_RUN_BYTES", 5 * module.kernel.nbytes // module.copies)
    monkeypatch.setattr(
        Gemm, "prepare", lambda gemm, weights: runs.append(len(weights)) or prepare(gemm, weights)
    )
    loaded(plan, module)
    assert runs == [5, 5, 5, 5, 2, 2]


class NoValues(TorchDispatchMode):
    """Runs our ops' own bodies, on meta tensors: to wait for a value, or to size by one, raises there."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        bodies = {"humming_linear": ops.linear._init_fn, "humming_experts": ops.experts._init_fn}
        return bodies.get(function.overloadpacket.__name__, function)(*args, **kwargs or {})


@pytest.mark.parametrize("ep_size", [1, 2])
def test_no_wait_and_no_shape_that_depends_on_data(stand_in, monkeypatch, ep_size):
    stand_in(86)
    plan = plan_of("moe-vlm-recipe", tp_size=ep_size, ep_size=ep_size)
    modules = [module_of(plan, "experts"), module_of(plan, "in_proj_qkvz")]
    experts, linear = (loaded(plan, module).to("meta") for module in modules)
    rows, launches = [gemm_spec.rows for module in modules for gemm_spec in gemm_specs(module)], []

    def launch(*, inputs, **_):
        launches.append(len(inputs))
        return inputs.new_empty(len(inputs), rows[len(launches) - 1])

    gemm_for = ops.gemm_for
    monkeypatch.setattr(ops, "gemm_for", lambda gemm_spec, dtype, _meta: gemm_for(gemm_spec, dtype, CPU))
    monkeypatch.setattr(humming.ops, "humming_gemm", launch)
    config = plan.checkpoint.config
    x, index, weights = (
        t.to("meta") for t in (torch.randn(5, config.hidden_size), *routing(5, config.num_experts))
    )
    with NoValues():
        assert experts(x, index, weights).shape == x.shape and linear(x).shape == (5, rows[2])
    assert launches == [15, 15, 5]
