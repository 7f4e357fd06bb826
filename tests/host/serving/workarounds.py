"""Each gives a context in which one of our workarounds for the recurrent state is turned off."""

import contextlib
import importlib
from unittest import mock

from tests.host.pytorch.test_later_hosts import initial_state_flags_go_stale


def _hosts_method(name):
    from trtllm_qwen35.engines.classic.runtime.layers import GatedDeltaNet

    return mock.patch.object(GatedDeltaNet, name, getattr(GatedDeltaNet.__base__, name))


def state_zeroed_on_each_chunk():
    return _hosts_method("forward_extend")


@contextlib.contextmanager
def stale_flags_kept():
    """No tree here has this fault, so a double supplies it. Later chunks keep their workaround."""
    from trtllm_qwen35.engines.classic.runtime.layers import GatedDeltaNet

    ours, hosts = GatedDeltaNet.forward, GatedDeltaNet.__base__.forward

    def forward(self, hidden_states, attn_metadata, mamba_metadata, *args, **kwargs):
        chosen = ours if mamba_metadata.use_initial_states else hosts
        return chosen(self, hidden_states, attn_metadata, mamba_metadata, *args, **kwargs)

    with initial_state_flags_go_stale(), mock.patch.object(GatedDeltaNet, "forward", forward):
        yield


def padding_left_on():
    return mock.patch("trtllm_qwen35.engines.trtllm.defaults.no_graph_padding", lambda plan: ())


def hosts_padding_slots():
    return mock.patch(
        "trtllm_qwen35.engines.classic.runtime.state.RecurrentState._skip_padding",
        lambda _, original, *sizes: original(*sizes),
    )


def _autodeploy(module):
    importlib.import_module("tensorrt_llm._torch.auto_deploy")
    return importlib.import_module(f"trtllm_qwen35.engines.autodeploy.runtime.{module}")


def _resuming(rule):
    """Our cached ops, with another rule for which sequences continue from their slot's state."""
    cached_ops = _autodeploy("cached_ops")
    batch = cached_ops._batch

    def batch_by_rule(*args):
        starts, slots, resumed = batch(*args)
        return starts, slots, rule(starts.diff(), resumed)

    return mock.patch.object(cached_ops, "_batch", batch_by_rule)


def one_token_prompts_resumed():
    return _resuming(lambda lengths, resumed: resumed | (lengths == 1))


def later_chunks_started_afresh():
    return _resuming(lambda lengths, resumed: resumed & (lengths == 1))


def one_token_prompts_left_in_place():
    return mock.patch.object(_autodeploy("one_token_prompts"), "_put_one_token_prompts_last", lambda _: None)


def no_spare_slot():
    op = _autodeploy("cached_ops").describe_batch

    def with_the_hosts_slots(*args):
        starts, _, resumed = op._init_fn(*args)
        return [starts, args[5].clone(), resumed]

    return mock.patch.dict(op._backend_fns, {None: with_the_hosts_slots})
