"""`smoke --url` against the host's own OpenAI server, in BF16 and with activations really rounded."""

from unittest import mock

import pytest

import trtllm_qwen35
from tests.fixtures import edited, made
from tests.host.conftest import Server
from tests.host.reuse.faults import no_restore
from tests.host.scenarios import listening, serving
from tests.smoke import faults
from tests.smoke.fake_server import codes, errors
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL
from trtllm_qwen35.hosts.adapters.tokenizer import load_tokenizer

CHUNK = 256
SIZES = {"max_seq_len": 2048, "max_num_tokens": CHUNK, "max_batch_size": 8, "enable_chunked_prefill": True}
SHORT = {"long_prompt": 0, "parsers": False}


def _smoke(served, folder, options=None, **asked):
    """In the host's process, which spares each test a start, and has `smoke` run beside the host."""
    options = {"dtype": "auto", "attn_backend": "TRTLLM", **SIZES, **(options or {})}
    rig = {"round_activations": True} | options.pop("rig", {})
    with serving(served, rig=rig, **options) as llm, listening(llm) as url:
        report = trtllm_qwen35.smoke(folder, url=url, timeout=600, **{"max_tokens": 16, **asked})
    print(report)
    return report


def _smoke_losing_state(*args, **asked):
    """With the host's own forward, which zeroes the recurrent state on every chunk of a prompt."""
    from trtllm_qwen35.engines.classic.runtime.layers import GatedDeltaNet

    with mock.patch.object(GatedDeltaNet, "forward", GatedDeltaNet.__base__.forward):
        return _smoke(*args, **asked)


@pytest.mark.slow
def test_the_host_passes(host):
    report = host.call(_smoke, EXAMPLE_MODEL, EXAMPLE_MODEL)
    assert (report.ok, report.reply, len(report.agreements)) == (True, "The capital of France is Paris.", 4)
    assert report.agreements[2].cached_tokens
    assert "text-only" not in codes(report)


@pytest.mark.slow
def test_state_lost_between_chunks_fails(host):
    assert errors(host.call(_smoke_losing_state, EXAMPLE_MODEL, EXAMPLE_MODEL)) == ["long-prompt-differs"]


@pytest.mark.slow
def test_a_wrong_parser_flag_does_no_harm(host):
    report = host.call(
        _smoke, EXAMPLE_MODEL, EXAMPLE_MODEL, {"reasoning_parser": "deepseek-r1"}, long_prompt=0
    )
    assert report.ok, str(report)


def another_fine_tune(tensors):
    """Two capitals change places."""
    (table,) = (tensor for name, tensor in tensors.items() if "embed_tokens" in name)
    pair = load_tokenizer(EXAMPLE_MODEL).encode(" Paris Rome")
    table[pair] = table[pair[::-1]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("dense-text-fp8", faults.skipped_reduction),  # the example model's replies barely need its last MLP
        ("example", another_fine_tune),
        ("example", faults.dropped_scale),
        ("example", faults.no_offset),
    ],
)
def test_other_weights_and_wrong_arithmetic_fail(host, tmp_path, name, fault):
    folder = EXAMPLE_MODEL if name == "example" else made(name)
    report = host.call(_smoke, edited(folder, tmp_path, tensors=fault), folder, **SHORT)
    assert errors(report)[0] == "server-disagrees"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense-text-fp8", pytest.param("moe-text-nvfp4", marks=pytest.mark.slow)])
def test_random_models_pass_with_an_fp8_kv_cache(host, name):
    options = {"kv_cache_config": {"dtype": "fp8"}, "rig": {"sm": 100}}  # which has it with chunked prefill
    report = host.call(_smoke, made(name), made(name), options, **SHORT)
    assert "the KV cache is FP8" in host.output
    assert report.ok and report.agreements[0].top1 < 1


@pytest.mark.slow
def test_trtllm_serve_with_no_options_passes(tree):
    with Server(tree, EXAMPLE_MODEL, env={"HOST_RIG_ROUND_ACTIVATIONS": "1"}, timeout=900) as server:
        report = trtllm_qwen35.smoke(EXAMPLE_MODEL, url=server.url, timeout=600)
    assert report.ok and len(report.agreements) == 4, str(report)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense-vlm-recipe", "moe-vlm-recipe"])
def test_trtllm_serve_keeps_nvidias_recipe_packed_on_ampere(tree, name):
    with Server(tree, made(name), env={"HOST_RIG_SM": "86"}, timeout=900, step_tokens=None) as server:
        report = trtllm_qwen35.smoke(made(name), url=server.url, timeout=600)
        assert "checking Humming's kernels" in server.log and "dequantized" not in server.log
    assert report.ok and report.agreements, str(report)


def _smoke_with_stale_reuse(*args):
    with no_restore():
        return _smoke(*args)


@pytest.mark.slow
def test_reuse_without_the_state_is_named(host):
    assert "stale-reuse" in errors(host.call(_smoke_with_stale_reuse, EXAMPLE_MODEL, EXAMPLE_MODEL))
