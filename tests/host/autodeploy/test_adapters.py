"""The host's import and AutoDeploy's export beside each release of Transformers."""

import gc
import importlib
import types
from unittest import mock

import pytest
import torch

from tests.fixtures import expected, made, relative_error
from tests.host import releases, scenarios
from tests.host.autodeploy.scenarios import examined
from tests.host.conftest import HostProcess, RemoteError
from trtllm_qwen35.hosts import patch_table, patching
from trtllm_qwen35.hosts.adapters import report
from trtllm_qwen35.hosts.adapters import table as adapters
from trtllm_qwen35.hosts.adapters.adapter import State

AUTODEPLOY = "tensorrt_llm._torch.auto_deploy"
BAMBA = "bamba export patch"
SINCE_5_2 = {
    "model types",
    "AutoModelForVision2Seq",
    "get_parameter_device",
    "get_parameter_dtype",
    "load_sharded_checkpoint",
    BAMBA,
}
SINCE_5_5 = SINCE_5_2 | {"HybridMambaAttentionDynamicCache"}
ADAPTED = {
    releases.OLDEST_TRANSFORMERS: set(),
    "4.57.3": {"model types"},
    "5.2.0": SINCE_5_2,
    "5.3.0": SINCE_5_2,
    "5.5.4": SINCE_5_5,
    None: SINCE_5_5 | {"Qwen2_5_VisionRotaryEmbedding", "position_ids_in_meshgrid"},
}
DATACLASS_CONFIGS = ("5.5.4", None)


def export_bamba():
    """With all default patches: the error against eager, and whether the classes are as they were."""
    from tensorrt_llm._torch.auto_deploy.export import torch_export_to_gm
    from transformers import BambaConfig
    from transformers.models.bamba import modeling_bamba as modeling

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    mamba = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 8}
    layers = {"num_hidden_layers": 2, "attn_layer_indices": [1], "initializer_range": 0.2}
    torch.manual_seed(0)
    model = modeling.BambaForCausalLM(BambaConfig(vocab_size=50, use_cache=False, **sizes, **mamba, **layers))
    inputs = {"input_ids": torch.randint(50, (2, 12)), "position_ids": torch.arange(12).repeat(2, 1)}
    with torch.no_grad():
        eager = model.eval()(**inputs).logits
        owners = (modeling, modeling.BambaMixer, modeling.BambaModel)
        before = [dict(vars(owner)) for owner in owners]
        graph = torch_export_to_gm(model, kwargs=inputs)
        assert "auto_deploy.torch_ssm" in graph.code
        return relative_error(graph(**inputs)[0], eager), before == [dict(vars(owner)) for owner in owners]


NEEDS_OWN_CONFIG = releases.only_where(releases.has_own_qwen3_next_config)


@pytest.mark.slow
@pytest.mark.parametrize(
    "transformers",
    [
        pytest.param(name, marks=[NEEDS_OWN_CONFIG] * (name == releases.OLDEST_TRANSFORMERS))
        for name in ADAPTED
    ],
    ids=lambda version: version or "installed",
)
def test_each_transformers(tree, transformers):
    adapted = ADAPTED[transformers]
    if not releases.has_own_qwen3_next_config(tree) and transformers == releases.unaided_transformers(tree):
        adapted = set()
    if transformers in DATACLASS_CONFIGS and releases.has_a_config_with_a_mutable_default(tree):
        adapted = adapted | {"mutable defaults"}
    folder = made("moe-vlm-recipe")
    with HostProcess(tree, transformers) as host:
        rows = host.call(report.describe)
        errors = host.call(scenarios.errors_of, folder, *expected(folder))
        assert scenarios.within(errors), errors
        assert [row for row in rows if row.state is State.CANNOT_ADAPT] == []
        assert {row.name for row in rows if row.state is State.ADAPTED} == adapted
        errors, _, _ = host.call(examined, folder, *expected(folder))
        assert scenarios.within(errors), errors
        error, restored = host.call(export_bamba)
        assert error < 1e-5 and restored


def export_without_the_bamba_adapter():
    others = tuple(adapter for adapter in adapters.ADAPTERS if adapter.name != BAMBA)
    with mock.patch.object(adapters, "ADAPTERS", others):
        export = importlib.import_module(f"{AUTODEPLOY}.export").torch_export_to_gm
    export(torch.nn.Linear(2, 2), (torch.ones(2, 2),))


@pytest.mark.slow
def test_without_the_bamba_adapter_the_original_error_is_back(tree):
    with HostProcess(tree, "5.3.0") as host, pytest.raises(RemoteError) as raised:
        host.call(export_without_the_bamba_adapter)
    assert raised.value.message == "Patch bamba failed to apply"
    assert "'BambaModel' has no attribute '_update_causal_mask'" in raised.value.traceback


def wrapped_functions():
    """Those of the host, at any depth, that `patching.wrap` has replaced."""
    importlib.import_module(AUTODEPLOY)
    assert patching.missing(patch_table.BY_NAME.values()) == []
    gc.unfreeze()
    functions = (value for value in gc.get_objects() if type(value) is types.FunctionType)
    wrapped = [
        f for f in functions if f.__code__.co_filename == patching.__file__ and hasattr(f, "__wrapped__")
    ]
    return {f.__qualname__ for f in wrapped if f.__module__.startswith("tensorrt_llm")}


def test_the_list_of_patches_is_whole(host):
    wrapped = host.call(wrapped_functions)
    listed = {patch.name.rpartition(".")[2] for patch in patch_table.BY_NAME.values()}
    assert len(wrapped) > 10 and {name.rpartition(".")[2] for name in wrapped} <= listed
