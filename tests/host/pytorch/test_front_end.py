"""`tensorrt_llm.LLM(model=CKPT)`: defaults, refusals and stop tokens."""

import json
from unittest import mock

import pytest
import torch

from tests.fixtures import edited, made
from tests.host import releases
from tests.host.conftest import RemoteError
from tests.host.scenarios import loaded, serving, start
from trtllm_qwen35.planning.memory import RESERVE_BYTES

DENSE = "dense-vlm-nvfp4-mlp"
# A sequence has three layers' BF16 convolution and float32 recurrent state.
STATE = 3 * (640 * 3 * 2 + 6 * 64 * 64 * 4)


def _settings(folder, **options):
    with loaded(folder, **{"dtype": "auto", "attn_backend": "TRTLLM", **options}) as engine:
        graphs = engine.args.cuda_graph_config
        return {
            "slots": len(engine.cache.get_ssm_states(0)),
            "reuse": engine.args.kv_cache_config.enable_block_reuse,
            "padding": graphs.enable_padding,
            "fraction": engine.args.kv_cache_config.free_gpu_memory_fraction,
            "fp8_cache": engine.model.model_config.quant_config.layer_quant_mode.has_fp8_kv_cache(),
            "dtype": engine.model.lm_head.weight.dtype,
        }


@pytest.mark.parametrize(("asked", "slots"), [(None, 16), (2048, 16), (20, 20)])
def test_batch_size_fits_unless_the_user_chose_it(host, asked, slots):
    gpu = {"gpu_bytes": RESERVE_BYTES + 2**21 + 60 * STATE}
    settings = host.call(_settings, made(DENSE), max_batch_size=asked, rig=gpu)
    assert (settings["slots"], settings["reuse"]) == (slots, False)


def test_the_kv_cache_leaves_room_for_a_mixed_step(host):
    gpu = {"gpu_bytes": RESERVE_BYTES + 2**21 + 60 * STATE}
    options = {"kv_cache_config": {"free_gpu_memory_fraction": 0.9}, "rig": gpu}
    assert host.call(_settings, made(DENSE), max_batch_size=1, **options)["fraction"] == 0.9
    assert host.call(_settings, made(DENSE), max_batch_size=20, **options)["fraction"] < 0.7
    assert "warning[memory-headroom]" in host.output


@pytest.mark.parametrize(
    ("sm", "options", "fp8"),
    [
        (120, {}, False),
        (120, {"kv_cache_config": {"dtype": "fp8"}}, True),
        (120, {"enable_chunked_prefill": True}, False),
        (120, {"enable_chunked_prefill": True, "kv_cache_config": {"dtype": "fp8"}}, False),
        (90, {"enable_chunked_prefill": True}, True),
        (86, {}, False),
    ],
)
def test_a_declared_fp8_cache_reaches_the_worker_only_where_attention_reads_it(host, sm, options, fp8):
    settings = host.call(
        _settings, made("dense-vlm-nvfp4-kv"), rig={"sm": sm}, attn_backend="TRTLLM", **options
    )
    assert settings["fp8_cache"] == fp8 and ("no attention kernel" in host.output) != fp8


def test_graph_padding_is_turned_off_and_said_unless_it_is_safe(host, tree):
    safe = releases.gives_padding_rows_free_slots(tree)
    assert host.call(_settings, made(DENSE), cuda_graph_config={"enable_padding": True})["padding"] == safe
    assert ("warning[graph-padding]" in host.output) == (not safe)


def test_a_float32_save_runs_in_bf16(host, tmp_path):
    folder = edited(made("dense-text-fp8"), tmp_path, config=lambda c: c.update(dtype="float32"))
    assert host.call(_settings, folder)["dtype"] == torch.bfloat16


def _start_without_reading(folder, speculate=False, **options):
    from tensorrt_llm.executor import GenerationExecutor
    from tensorrt_llm.llmapi import MTPDecodingConfig

    if speculate:
        options["speculative_config"] = MTPDecodingConfig(use_mtp_vanilla=True)
    with mock.patch.object(GenerationExecutor, "create", side_effect=AssertionError("a worker was started")):
        start(folder, dtype="auto", **options)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("dense-text-nvfp4-awq", {}, ["error[awq-damaged]", "NVFP4_MLP_ONLY_CFG"]),
        (DENSE, {"speculate": True}, ["error[speculation-unsupported]", "use_mtp_vanilla: false"]),
        (DENSE, {"max_beam_width": 2}, ["error[beam-search-unsupported]"]),
        (DENSE, {"rig": {"gpu_bytes": RESERVE_BYTES + 2**20}}, ["error[weights-too-large]"]),
        (
            DENSE,
            {"max_batch_size": 200, "rig": {"gpu_bytes": RESERVE_BYTES + 2**21 + 60 * STATE}},
            ["error[state-too-large]", "fix: max_batch_size: 16"],
        ),
    ],
)
def test_refused_before_a_worker_starts(host, name, options, words):
    with pytest.raises(RemoteError) as caught:
        host.call(_start_without_reading, made(name), **options)
    assert caught.value.type_name.endswith("Qwen35Error")
    assert all(word in caught.value.message for word in words), caught.value.message


NORM = "model.language_model.layers.1.linear_attn.norm.weight"


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        (lambda t: t.pop(NORM), "layers.1.linear_attn.norm.weight"),
        (lambda t: t.update({NORM: torch.ones(3)}), NORM),
        (lambda t: t.update({"model.language_model.surprise.weight": torch.ones(3)}), "surprise.weight"),
    ],
    ids=["missing", "misshapen", "extra"],
)
def test_a_wrong_tensor_stops_the_load_with_its_name(host, tmp_path, edit, name):
    with pytest.raises(RemoteError, match=name):
        host.call(_start_without_reading, edited(made(DENSE), tmp_path, tensors=edit))


def test_no_tokenizer_stops_the_start_instead_of_every_request(host, tmp_path):
    folder = edited(made(DENSE), tmp_path)
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(RemoteError, match="tokenizer-unreadable"):
        host.call(_start_without_reading, folder)
    host.call(start, folder, skip_tokenizer_init=True)


def _generate(folder, prompt_ids, **sampling):
    from tensorrt_llm import SamplingParams

    with serving(folder) as llm:
        output = llm.generate(prompt_ids, SamplingParams(max_tokens=6, **sampling)).outputs[0]
        return list(output.token_ids), output.finish_reason


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_stops_on_a_token_that_only_one_file_names(host, tmp_path, file):
    folder = edited(made("dense-text-fp8"), tmp_path)
    reply = json.loads((folder / "oracle" / "reply.json").read_text())
    tokens = reply["token_ids"]
    content = json.loads((folder / file).read_text())
    (folder / file).write_text(json.dumps(content | {"eos_token_id": [tokens[2]]}))
    assert host.call(_generate, folder, reply["prompt_ids"]) == (tokens[: tokens.index(tokens[2])], "stop")
    assert host.call(_generate, folder, reply["prompt_ids"], ignore_eos=True) == (tokens, "length")


def _update_weights(folder):
    with loaded(folder) as engine:
        engine.model.load_weights({"lm_head.weight": torch.zeros(1)})


def test_weights_from_elsewhere_are_refused_not_ignored(host):
    with pytest.raises(RemoteError, match="weight-source-unsupported"):
        host.call(_update_weights, made(DENSE))
