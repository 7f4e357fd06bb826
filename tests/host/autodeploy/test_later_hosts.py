"""Where the AutoDeploy of later releases differs from 1.2.0rc1's. Doubles stand in for what no tree has."""

import importlib
import types
from unittest import mock

import pytest
import torch

from tests.fixtures import made
from tests.host import releases
from tests.host.autodeploy.scenarios import loaded
from tests.host.conftest import RemoteError
from trtllm_qwen35.hosts import patch_table


def ours(name):
    importlib.import_module("tensorrt_llm._torch.auto_deploy")
    return importlib.import_module(f"trtllm_qwen35.engines.{name}")


def state_where_the_host_counts_the_slots():
    sequences = types.SimpleNamespace(max_batch_size=4, max_state_slots=7, device="cpu")
    return ours("autodeploy.runtime.state")._zeros((2, 3), torch.float32, sequences)


def test_state_slots(host):
    assert torch.equal(host.call(state_where_the_host_counts_the_slots), torch.zeros(7, 2, 3))


def state_from_a_resource_handler():
    state = ours("autodeploy.runtime.state")
    sequences = state.attention_interface.SequenceInfo(max_seq_len=8, max_batch_size=6)
    with mock.patch.object(torch, "empty", lambda *shape, **options: torch.full(shape, torch.nan, **options)):
        return state._per_slot(2, 3, dtype=torch.float32).allocate(sequences)


@releases.only_where(releases.has_resource_handlers)
def test_resource_handlers_give_zeros(host, tree):
    assert torch.equal(host.call(state_from_a_resource_handler), torch.zeros(7, 2, 3))


def with_the_hosts_delta_rule(folder):
    transforms, factory = (
        ours("autodeploy.runtime.transforms"),
        ours("autodeploy.runtime.factory").Qwen35Factory(str(folder)),
    )
    optimizer = types.SimpleNamespace(factory=factory)
    with mock.patch.object(transforms.ops, "uses_hosts_ops", lambda: True):
        steps = transforms.add_steps(lambda _, config: list(config), optimizer, {"initialize_cache": {}})
    return steps, factory.get_cache_config_updates(), factory.vocab_size_padded


def test_a_host_with_its_own_ops(host):
    steps = ["qwen35_require_caches", "initialize_cache"]
    assert host.call(with_the_hosts_delta_rule, made("dense-vlm-nvfp4-kv")) == (steps, {"dtype": "fp8"}, 272)


def slots_cleared_for_the_hosts_ops(folder):
    """A one-token prompt, a longer one and a one-token last chunk, in slots that all hold something."""
    with loaded(folder) as engine, torch.inference_mode():
        engine.step({1: [3, 4, 5]})
        with mock.patch.object(ours("autodeploy.runtime.ops"), "uses_hosts_ops", lambda: True):
            engine.prepare({2: [6], 1: [7], 3: [8, 9]}, as_context={1})
        states = [cache for name, cache in engine.caches.items() if "qwen35" in name]
        return [[slot for slot, state in enumerate(cache) if not state.any()] for cache in states]


@releases.only_where(releases.has_resource_handlers)
def test_a_one_token_prompt_gets_a_clear_slot_where_the_hosts_ops_run(host, tree):
    assert host.call(slots_cleared_for_the_hosts_ops, made("dense-vlm-bf16")) == [[1]] * 6


def on_a_host_that_lacks_a_symbol(folder):
    registration = ours("registration")
    llm = importlib.import_module("tensorrt_llm._torch.auto_deploy.llm").LLM
    with (
        mock.patch.object(
            patch_table,
            "AUTODEPLOY",
            [patch_table.Patch("_torch.auto_deploy.llm:LLM.renamed", patch_table.Scope.SUBCLASS, "")],
        ),
        mock.patch.object(llm, "__init__", lambda *args: None),
    ):
        registration.register_autodeploy()
        llm(str(folder.parent))
        llm(str(folder))


def test_a_missing_symbol_is_named_when_qwen3_5_is_loaded(host):
    with pytest.raises(RemoteError, match=r"host-unsupported.*LLM\.renamed\s+fix: use --backend pytorch"):
        host.call(on_a_host_that_lacks_a_symbol, made("dense-vlm-bf16"))


def takes_the_hosts_op(*arguments):
    schema = types.SimpleNamespace(arguments=[types.SimpleNamespace(name=name) for name in arguments])
    op = types.SimpleNamespace(default=types.SimpleNamespace(_schema=schema))
    with mock.patch.object(torch.ops.auto_deploy, "torch_gated_delta_rule", op, create=True):
        return ours("autodeploy.runtime.ops").uses_hosts_ops()


def test_the_hosts_op_is_passed_over_while_it_keeps_a_16_bit_state(host):
    assert not host.call(takes_the_hosts_op, "q", "k", "v", "g", "beta")
    assert host.call(takes_the_hosts_op, "q", "k", "v", "a", "b", "A_log", "dt_bias")
