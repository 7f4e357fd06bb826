"""What `LLM(...)` does with its options, before any worker starts."""

import json
from unittest import mock

import pytest
from tokenizers import Tokenizer

from tests.fixtures import edited, made, relative_error
from tests.host import releases, rig
from tests.host.autodeploy.scenarios import QUICK, loaded
from tests.host.conftest import RemoteError, Server
from tests.host.other_models import make_llama, reference_logits
from tests.host.pytorch.test_serving import assert_knows_the_answers, chat
from tests.host.rig.autodeploy import worker_arguments
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL


def front_end(folder, **options):
    """The arguments that workers would get, and a request's stop tokens."""
    from tensorrt_llm import SamplingParams
    from tensorrt_llm._torch.auto_deploy import LLM

    llm = LLM(str(folder), executor_cls=mock.Mock(), **options)
    args, params = worker_arguments(llm.args), llm._prepare_sampling_params(SamplingParams())
    names = ("model_factory", "max_batch_size", "max_seq_len", "max_num_tokens")
    return {name: getattr(args, name) for name in names} | {
        "cache_share": getattr(args, "free_mem_ratio", args.kv_cache_config.free_gpu_memory_fraction),
        "reuse": args.kv_cache_config.enable_block_reuse,
        "stops": {params.end_id, *(params.stop_token_ids or ())},
        "model_kwargs": args.model_kwargs,
    }


def test_defaults(host, tree):
    chosen = host.call(front_end, made("dense-vlm-bf16"), max_batch_size=2048, max_seq_len=None)
    wanted = {"max_batch_size": 256, "max_seq_len": 4096, "max_num_tokens": 8192}
    wanted["cache_share"] = 0.8 if releases.has_free_mem_ratio(tree) else 0.9  # the latter is the host's own
    assert chosen.items() >= (wanted | {"reuse": False}).items()
    assert "of float32 recurrent state" in host.output and "never run on a GPU" in host.output


def test_choices_are_kept(host, tree, tmp_path):
    (tmp_path / "more.yaml").write_text("max_batch_size: 3")
    given = {"max_seq_len": 512, "max_num_tokens": 128}
    cache = {"mamba_ssm_cache_dtype": "bfloat16"}
    options = {"yaml_extra": [tmp_path / "more.yaml"], "kv_cache_config": cache, "tensor_parallel_size": 1}
    if releases.has_free_mem_ratio(tree):
        options["free_mem_ratio"] = 0.0
    else:
        cache["free_gpu_memory_fraction"] = 0.0
    chosen = host.call(front_end, made("dense-vlm-bf16"), **given, **options)
    assert chosen.items() >= (given | {"max_batch_size": 3, "cache_share": 0.0}).items()
    assert "warning[prompt-limit]" in host.output and "of bfloat16 recurrent state" in host.output


def test_stop_tokens_are_the_union(host, tmp_path):
    folder = edited(made("dense-vlm-bf16"), tmp_path, config=lambda config: config.update(eos_token_id=7))
    assert host.call(front_end, folder)["stops"] >= {7, 258}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dense-vlm-bf16", {"tensor_parallel_size": 2}, "fix: --backend pytorch; or tensor_parallel_size: 1"),
        (
            "dense-vlm-bf16",
            {"world_size": 2},
            "fix: --backend pytorch, and remove world_size, and tensor_parallel_size: 2",
        ),
        ("dense-vlm-bf16", {"mode": "transformers"}, "mode: graph"),
        ("dense-vlm-bf16", {"colour": 1}, "invalid argument: colour"),
        ("dense-vlm-nvfp4-kv", {"attn_backend": "triton"}, "attn_backend: flashinfer"),
        ("dense-text-nvfp4-awq", {}, r"error\[awq-damaged"),
    ],
)
def test_refusals(host, name, options, message):
    with pytest.raises(RemoteError, match=message):
        host.call(front_end, made(name), **options)


@pytest.mark.slow
def test_reuse_that_was_asked_for_is_turned_off_with_a_warning(host):
    found = host.call(front_end, made("dense-vlm-bf16"), kv_cache_config={"enable_block_reuse": True})
    assert found["reuse"] is False and "warning[block-reuse]" in host.output


def on_a_small_gpu(folder):
    with rig.configured(gpu_bytes=2 << 30):
        return front_end(folder, max_batch_size=2000)


def test_state_that_does_not_fit(host):
    with pytest.raises(RemoteError, match=r"state-too-large.*float32 recurrent state"):
        host.call(on_a_small_gpu, made("dense-vlm-bf16"))


def prompt_longer_than_a_step(folder):
    from tensorrt_llm._torch.auto_deploy import LLM

    llm = LLM(str(folder), executor_cls=mock.Mock(), max_num_tokens=16, max_seq_len=64)
    llm._executor.is_shutdown.return_value = False
    llm.generate([5] * 17)


def test_long_prompt_is_refused(host):
    with pytest.raises(RemoteError, match="the prompt has 17 tokens, and max_num_tokens is 16"):
        host.call(prompt_longer_than_a_step, made("dense-vlm-bf16"))


def test_other_models_keep_their_options(host, tmp_path):
    chosen = host.call(front_end, make_llama(tmp_path))
    stock = {"model_factory": "AutoModelForCausalLM", "max_seq_len": 512, "reuse": True, "model_kwargs": {}}
    assert chosen.items() >= stock.items()


def stock_logits(folder, ids):
    options = {"whole": True, "kv_cache_config": {"enable_block_reuse": False}, "skip_tokenizer_init": True}
    with loaded(folder, **options) as engine:
        return engine.step({1: ids})[1]


@pytest.mark.slow
def test_other_models_take_the_stock_path(host, tmp_path):
    folder, ids = make_llama(tmp_path), list(range(5, 25))
    assert relative_error(host.call(stock_logits, folder, ids), reference_logits(folder, ids)) < 1e-4


@pytest.mark.slow
def test_plain_trtllm_serve_under_the_transformers_of_the_report(tree):
    """No YAML at all, an NVFP4 checkpoint, and the Transformers that gave "Patch bamba failed to apply"."""
    with Server(tree, EXAMPLE_MODEL, "--backend", "_autodeploy", transformers="5.3.0") as server:
        assert_knows_the_answers(server)


@pytest.mark.slow
def test_greedy_reply_is_the_oracles(tree, tmp_path):
    folder = made("moe-vlm-recipe")
    reply = json.loads((folder / "oracle" / "reply.json").read_text())
    text = Tokenizer.from_file(str(folder / "tokenizer.json")).decode(reply["token_ids"])
    options = {"dtype": "float32", "max_batch_size": 8, "max_num_tokens": 256, "tensor_parallel_size": 1}
    (tmp_path / "opts.yaml").write_text(json.dumps(options | {"transforms": QUICK}))
    flags = ("--backend", "_autodeploy", "--extra_llm_api_options", tmp_path / "opts.yaml")
    with Server(tree, folder, *flags) as server:
        assert chat(server, reply["messages"], len(reply["token_ids"])) == (text, "length")
