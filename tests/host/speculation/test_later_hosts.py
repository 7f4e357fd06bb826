"""Doubles of what 1.2.1 and 1.3.0rc4 to rc8 do otherwise with drafts, written from copies of their source."""

import contextlib
import os
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.fixtures import made
from tests.host.scenarios import loaded
from tests.host.speculation import probes, references
from tests.host.speculation.test_steps import DENSE


@contextlib.contextmanager
def a_mask_gets_no_draft_layers():
    """From 1.3.0rc4, `get_pp_layers` adds a draft's layers only where it is given no mask."""
    from tensorrt_llm._torch.pyexecutor import resource_manager

    original = resource_manager.get_pp_layers

    def get_pp_layers(num_layers, mapping, spec_config=None, layer_mask=None):
        return original(num_layers, mapping, spec_config if layer_mask is None else None, layer_mask)

    with mock.patch.object(resource_manager, "get_pp_layers", get_pp_layers):
        yield


@pytest.mark.parametrize("method", ["mtp", "eagle3"])
def test_the_draft_keeps_its_kv_layer(host, plain, method):
    replies = host.call(
        probes.replies, made(DENSE), references.settings_of(method, 2), change=a_mask_gets_no_draft_layers
    )
    assert replies == plain(made(DENSE)).replies


def _what_a_worker_has():
    from tensorrt_llm._torch.pyexecutor._util import KvCacheCreator
    from tensorrt_llm.llmapi.llm_args import DecodingBaseConfig

    config = DecodingBaseConfig.from_dict(probes.mtp(3))
    with mock.patch.object(type(config), "_allow_separate_draft_kv_cache", True, create=True):
        os.environ.pop("TRTLLM_ENABLE_XQA_JIT", None)
        with loaded(made(DENSE), speculative_config=config, attn_backend="TRTLLM") as engine:
            counted = KvCacheCreator._get_kv_size_per_token(
                SimpleNamespace(_model_engine=engine.model_engine)
            )
            separate = engine.llm.args.speculative_config._allow_separate_draft_kv_cache
            return separate, os.environ.get("TRTLLM_ENABLE_XQA_JIT"), counted


def test_a_worker_with_drafts_has_one_cache_compiled_attention_and_true_sizes(host):
    """The model has one attention layer and the draft another, each with two heads of 64 float32 values."""
    assert host.call(_what_a_worker_has) == (False, "1", 2 * 2 * 2 * 64 * 4)


def _arguments_for_januarys_signature():
    from trtllm_qwen35.engines.classic.runtime.speculation.methods import _turn_on_drafts

    given = []

    def update(
        batch_size,
        is_spec_decoding_enabled,
        is_spec_dec_tree,
        is_spec_dec_dynamic_tree,
        max_draft_len,
        max_total_draft_tokens,
        model_is_wrapped=False,
    ):
        given.extend((batch_size, is_spec_decoding_enabled, max_draft_len, max_total_draft_tokens))

    _turn_on_drafts(SimpleNamespace(update_spec_dec_param=update), 8, 3)
    return given


def test_drafts_are_turned_on_with_each_signature(host):
    assert host.call(_arguments_for_januarys_signature) == [8, True, 3, 3]
