"""Packed weights inside the host's own modules, on a GPU for which the host has no kernel of its own."""

from unittest import mock

import pytest
import torch

from tests.fixtures import expected, made
from tests.host.autodeploy import scenarios as autodeploy
from tests.host.conftest import RemoteError
from tests.host.scenarios import HUMMING, Capturable, errors_and_dtypes, loaded, start, within
from tests.humming.support import PACKED, folder_of
from trtllm_qwen35 import open_checkpoint
from trtllm_qwen35.checkpoint.names import pattern_of
from trtllm_qwen35.formats import INT4, PLAIN
from trtllm_qwen35.hosts.options.values import Backend, Options
from trtllm_qwen35.planning.memory import RESERVE_BYTES
from trtllm_qwen35.planning.modules import group_modules

RECIPES = ("dense-vlm-recipe", "moe-vlm-recipe")
TP2 = {"tensor_parallel_size": 2}
LAYOUTS = {"tp2": TP2, "ep2": TP2 | {"moe_expert_parallel_size": 2}, "pp2": {"pipeline_parallel_size": 2}}
AMPERE = {"rig": {"sm": 86}}


def rig_for(name):
    """Of these formats, the host has only INT4 on Ampere, and not that on Blackwell."""
    specs = group_modules(open_checkpoint(folder_of(name)), Options())
    return {"sm": 120 if any(spec.stored is INT4 for spec in specs) else 86}


def case(*values):
    return pytest.param(*values, marks=() if values[0] in RECIPES else pytest.mark.slow)


def quantized_modules(folder, backend):
    specs = group_modules(open_checkpoint(folder), Options(), fuses=backend is Backend.PYTORCH)
    return {pattern_of(spec.name) for spec in specs if spec.stored is not PLAIN}


def packed(dtypes):
    return {module for module, dtype in dtypes.items() if dtype == HUMMING}


@pytest.mark.parametrize("name", [case(name) for name in PACKED])
def test_pytorch_backend(host, name):
    folder = folder_of(name)
    errors, dtypes = host.call(errors_and_dtypes, folder, *expected(folder), rig=rig_for(name))
    assert within(errors), errors
    assert packed(dtypes) == quantized_modules(folder, Backend.PYTORCH)


@pytest.mark.parametrize("name", [case(name) for name in PACKED])
def test_autodeploy(host, name):
    folder = folder_of(name)
    errors, dtypes, _ = host.call(autodeploy.examined, folder, *expected(folder), rig=rig_for(name))
    assert within(errors), errors
    assert packed(dtypes) == {
        module.rpartition(".")[2] for module in quantized_modules(folder, Backend.AUTODEPLOY)
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [case(name, layout) for name in PACKED for layout in LAYOUTS if layout != "ep2" or "moe" in name],
)
def test_two_ranks(two_ranks, name, layout):
    folder = folder_of(name)
    results = two_ranks.call(
        errors_and_dtypes, folder, *expected(folder), rig=rig_for(name), **LAYOUTS[layout]
    )
    assert all(within(errors) for errors, _ in results), results
    assert set().union(*(packed(dtypes) for _, dtypes in results)) == quantized_modules(
        folder, Backend.PYTORCH
    )


def _with_a_wrong_nvfp4_kernel(scenario, *args, **options):
    import humming.ops

    right = humming.ops.humming_gemm

    def wrong(**call):
        return right(**call).roll(int(call["weight_scale"].dtype is torch.float8_e4m3fn), dims=1)

    with mock.patch.object(humming.ops, "humming_gemm", wrong):
        return scenario(*args, **options)


@pytest.mark.parametrize(
    ("scenario", "experts", "attention"),
    [(errors_and_dtypes, "mlp.experts", "self_attn.o_proj"), (autodeploy.examined, "experts", "o_proj")],
    ids=["pytorch", "autodeploy"],
)
def test_a_wrong_kernel_is_replaced(host, scenario, experts, attention):
    folder = made("moe-vlm-recipe")
    errors, dtypes, *_ = host.call(_with_a_wrong_nvfp4_kernel, scenario, folder, *expected(folder), **AMPERE)
    assert within(errors), errors
    assert (dtypes[experts], dtypes[attention]) == (torch.float32, HUMMING)
    assert "warning[kernel-rejected]" in host.output


@pytest.mark.parametrize(
    ("scenario", "mebibytes"), [(start, 16), (autodeploy.start, 24)], ids=["pytorch", "autodeploy"]
)
def test_a_fallback_that_leaves_no_room_for_the_batch_stops_the_start(host, scenario, mebibytes):
    folder, options = (
        made("moe-vlm-recipe"),
        {"rig": {"sm": 86, "gpu_bytes": RESERVE_BYTES + (mebibytes << 20)}},
    )
    host.call(scenario, folder, max_batch_size=32, **options)
    with pytest.raises(RemoteError, match=r"(?s)error\[kernel-rejected\].*error\[state-too-large\]"):
        host.call(_with_a_wrong_nvfp4_kernel, scenario, folder, max_batch_size=32, **options)


def _decode_step(folder, **options):
    from tests.humming.stand_in import compiled

    with loaded(folder, dtype="auto", attn_backend="TRTLLM", **AMPERE, **options) as engine:
        before = set(compiled)
        engine.step({0: [1, 2, 3], 1: [4]})
        inputs = engine.prepare({0: [5], 1: [6]})
        with Capturable() as watched:
            logits = engine.forward(inputs)
        return watched.forbidden, compiled - before, logits[0].shape


def test_nothing_waits_or_compiles_in_a_decode_step(host):
    assert host.call(_decode_step, made("moe-vlm-recipe")) == ([], set(), (1, 272))


@pytest.mark.slow
def test_dummy_weights(host):
    assert host.call(_decode_step, made("moe-vlm-recipe"), load_format="dummy")[2] == (1, 272)
    host.call(autodeploy.start, made("moe-vlm-recipe"), skip_loading_weights=True, **AMPERE)
