"""Real processes over gloo, against the oracle that one rank is held to."""

from unittest import mock

import pytest
import torch

from tests.fixtures import NAMES, edited, expected, made, relative_error
from tests.fixtures.deep import BF16_NAMES, QUANTIZED_NAMES, deep
from tests.host.conftest import RemoteError
from tests.host.scenarios import (
    batch_errors,
    errors_and_dtypes,
    errors_of,
    largest,
    loaded,
    smallest,
    start,
    within,
)
from tests.reference import transformers_logits

TP2 = {"tensor_parallel_size": 2}
EP2 = TP2 | {"moe_expert_parallel_size": 2}
PP2 = {"pipeline_parallel_size": 2}
LAYOUTS = {"tp2": TP2, "ep2": EP2, "pp2": PP2}
FOUR = {
    "tp4": {"tensor_parallel_size": 4},
    "tp2-pp2": TP2 | PP2,
    "tp4-ep2": EP2 | {"tensor_parallel_size": 4},
}
QUICK = (
    "dense-vlm-bf16",
    "dense-text-fp8",
    "dense-text-nvfp4-tied",
    "moe-vlm-bf16",
    "moe-text-fp8",
    "moe-text-nvfp4",
)
STORED = {"fp8": torch.float8_e4m3fn, "nvfp4": torch.uint8, "bf16": torch.float32}


def cases(names, layouts):
    return [(name, layout) for name in names for layout in layouts if "ep" not in layout or "moe" in name]


def assert_matches(group, folder, layout):
    results = group.call(errors_and_dtypes, folder, *expected(folder), **layout)
    print("largest error", largest(largest(errors.values()) for errors, _ in results))
    for errors, dtypes in results:
        assert within(errors), errors
        down = dtypes.get("mlp.down_proj") or dtypes["mlp.shared_expert.down_proj"]
        assert down == STORED[folder.name.split("-")[2]], "the weights did not stay as stored"


@pytest.mark.parametrize(("name", "layout"), cases(QUICK, LAYOUTS))
def test_parallel_on_two_ranks(two_ranks, name, layout):
    assert_matches(two_ranks, made(name), LAYOUTS[layout])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layout"), cases([name for name in NAMES if name not in QUICK], LAYOUTS))
def test_parallel_in_every_other_format(two_ranks, name, layout):
    options = {"env": {"TRTLLM_QWEN35_FORCE": "1"}, "rig": {"sm": 90 if "block" in name else 120}}
    for errors in two_ranks.call(errors_of, made(name), *expected(made(name)), **options, **LAYOUTS[layout]):
        assert within(errors), errors


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layout"), cases(BF16_NAMES + QUANTIZED_NAMES, FOUR))
def test_parallel_on_four_ranks(four_ranks, name, layout):
    assert_matches(four_ranks, deep(name), FOUR[layout])


def test_parallel_with_more_ranks_than_kv_heads(two_ranks, tmp_path):
    def keep_one_head(tensors):
        for name, tensor in tensors.items():
            if (".k_proj." in name or ".v_proj." in name) and tensor.dim() == 2:
                tensors[name] = tensor[:64].clone()

    folder = edited(
        made("dense-text-nvfp4-tied"), tmp_path, lambda c: c.update(num_key_value_heads=1), keep_one_head
    )
    for errors in two_ranks.call(errors_of, folder, *transformers_logits(folder), **TP2):
        assert within(errors), errors


def _errors_without_the_last_reduction(folder):
    with loaded(folder, **TP2) as engine:
        mlp = engine.model.model.layers[-1].mlp
        reduction = mlp.allreduce if hasattr(mlp, "experts") else mlp.down_proj.all_reduce
        reduction.forward = lambda tensor, **_: tensor
        return batch_errors(engine, *expected(folder))


@pytest.mark.parametrize("name", ["dense-text-fp8", "moe-vlm-bf16"])
def test_parallel_comparison_notices_a_missing_last_reduction(two_ranks, name):
    for errors in two_ranks.call(_errors_without_the_last_reduction, made(name)):
        assert smallest(errors.values()) > 1e-2, errors


def _errors_where_the_host_fuses_reductions(folder):
    from tensorrt_llm._torch.models.modeling_qwen3_next import Qwen3NextModel

    construct = Qwen3NextModel.__init__

    def fusing(self, model_config):
        construct(self, model_config)
        for layer in self.layers:
            layer.fusion_config.PRE_MOE_FUSION = layer.fusion_config.POST_MOE_FUSION = True
            layer.disable_attn_allreduce = True

    with mock.patch.object(Qwen3NextModel, "__init__", fusing):
        return errors_of(folder, *expected(folder), **TP2)


def test_parallel_reductions_are_never_deferred(two_ranks):
    for errors in two_ranks.call(_errors_where_the_host_fuses_reductions, made("dense-text-fp8")):
        assert within(errors), errors


def _a_batch_for_each_stage(folder):
    ids, logits = expected(folder)
    with loaded(folder, max_batch_size=1, **PP2) as engine:
        for request in (0, 1):
            engine.step({request: ids[0, : 5 + request]})
        error = relative_error(engine.step({0: ids[0, 5:6]})[0], logits[0, 5])
        layers = engine.model.model.layers
        return error, [i for i, layer in enumerate(layers) if next(layer.mlp.parameters(), None) is not None]


def test_parallel_stages_hold_their_own_layers_and_state_for_every_batch_in_flight(two_ranks):
    errors, layers = zip(*two_ranks.call(_a_batch_for_each_stage, made("dense-text-fp8")), strict=True)
    assert largest(errors) < 1e-4
    assert layers == ([0, 1], [2, 3])


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        (TP2 | {"enable_attention_dp": True}, "enable_attention_dp: false"),
        ({"context_parallel_size": 2}, "context_parallel_size: 1"),
    ],
)
def test_parallel_modes_that_the_host_gets_wrong_are_refused(two_ranks, options, fix):
    with pytest.raises(RemoteError, match=rf"error\[parallel-unsupported\].*\n  fix: {fix}"):
        two_ranks.call(start, made("dense-text-fp8"), **options)
