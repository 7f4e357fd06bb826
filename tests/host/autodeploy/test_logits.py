"""The host's real optimizer pipeline and engine, against the oracle."""

from unittest import mock

import pytest
import torch

from tests.fixtures import NAMES, edited, expected, made, relative_error
from tests.host import releases
from tests.host.autodeploy.scenarios import examined, loaded, start
from tests.host.conftest import RemoteError
from tests.host.scenarios import HUMMING, within
from tests.reference import transformers_logits

F32, FP8, PACKED = torch.float32, torch.float8_e4m3fn, torch.uint8
# What must stay quantized, or must not be.
KEPT = {
    "dense-vlm-mixed": {"in_proj_qkv": FP8, "q_proj": FP8, "down_proj": PACKED, "in_proj_a": F32},
    "moe-text-fp8": {"experts": FP8, "o_proj": FP8, "gate": F32},
    "moe-text-nvfp4": {"experts": PACKED, "out_proj": PACKED, "lm_head": F32},
    "moe-vlm-bf16": {"experts": F32},
    "dense-text-fp8": {"up_proj": FP8},
    "dense-vlm-nvfp4-mlp": {"up_proj": PACKED, "q_proj": F32},
    "dense-text-fp8-block": {"up_proj": HUMMING},
    "dense-vlm-nvfp4-mlp-wo": {"up_proj": HUMMING},
}
EVERY_RUN = ("dense-vlm-mixed", "moe-text-fp8", "moe-text-nvfp4")
WHOLE_PIPELINE = ("dense-text-fp8", "dense-vlm-nvfp4-mlp", "moe-vlm-bf16", "moe-vlm-recipe")
CACHED = {"trtllm_qwen35.cached_convolution", "trtllm_qwen35.cached_delta_rule"}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in EVERY_RUN else pytest.mark.slow) for n in NAMES if "awq" not in n],
)
def test_every_kind_of_batch(host, name):
    errors, dtypes, ops = host.call(examined, made(name), *expected(made(name)), whole=name in WHOLE_PIPELINE)
    print(errors)
    assert within(errors), errors
    assert dtypes.items() >= KEPT.get(name, {}).items()
    assert ops >= CACHED | {"auto_deploy.flashinfer_attention_mha_with_cache"}


def with_prompts_in_the_order_given(folder):
    from trtllm_qwen35.engines.autodeploy.runtime import one_token_prompts

    with mock.patch.object(one_token_prompts, "_put_one_token_prompts_last"):
        return examined(folder, *expected(folder))[0]


@releases.only_where(releases.takes_one_token_for_a_decode)
def test_left_ahead_of_a_longer_one_a_one_token_prompt_misaligns_the_batch(host, tree):
    errors = host.call(with_prompts_in_the_order_given, made("dense-vlm-bf16"))
    assert errors["prefill"] < 1e-4 and not errors["mixed"] < 1e-4


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_bf16_through_the_transforms_that_float32_never_reaches(host, tmp_path, whole):
    def released_rotary_width_with_yarn(config):
        yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
        rope = config["text_config"]["rope_parameters"]
        rope.update(yarn, partial_rotary_factor=0.5, mrope_section=[11, 11, 10])
        config["text_config"].update(head_dim=128, num_attention_heads=2, num_key_value_heads=1)

    def wider_head_norms(tensors):
        for name in [name for name in tensors if name.endswith(("q_norm.weight", "k_norm.weight"))]:
            tensors[name] = tensors[name].repeat(2)

    folder = edited(made("dense-vlm-nvfp4-mlp"), tmp_path, released_rotary_width_with_yarn, wider_head_norms)
    ids, logits = transformers_logits(folder)
    errors, dtypes, ops = host.call(examined, folder, ids, logits, dtype=None, whole=whole)
    assert within(errors, 0.05), errors
    assert "auto_deploy.flashinfer_rope" in ops
    assert dtypes["q_proj"] is torch.bfloat16  # the host would force float16 on an NVFP4 checkpoint


def without_activation_scales(tensors):
    for name in [name for name in tensors if name.endswith("input_scale")]:
        del tensors[name]


def test_scales_in_other_shards_or_absent(host, tmp_path):
    folder = edited(made("dense-vlm-mixed"), tmp_path, tensors=without_activation_scales, shards=7)
    options = {"env": {"TRTLLM_QWEN35_W4A4": "1"}}
    errors, dtypes, _ = host.call(examined, folder, *expected(folder), **options)
    assert within(errors), errors
    assert dtypes.items() >= KEPT["dense-vlm-mixed"].items()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "limit"), [("moe-text-fp8", 0.15), ("moe-text-nvfp4", 0.4)])
def test_rounded_activations_are_in_range(host, name, limit):
    """Unrounded activations hide a wrong input scale, which the output's scale then cancels."""
    errors, _, _ = host.call(examined, made(name), *expected(made(name)), rig={"round_activations": True})
    assert within(errors, limit) and not within(errors), errors


@pytest.mark.slow
def test_torch_attention(host):
    folder = made("dense-vlm-bf16")
    errors, _, _ = host.call(examined, folder, *expected(folder), attn_backend="torch")
    assert within(errors), errors


def one_request_after_another(folder, **options):
    """With one slot, the second request starts on the first one's state, and has a one-token prompt."""
    ids, logits = expected(folder)
    ids = ids[0].tolist()
    with loaded(folder, max_batch_size=1, **options) as engine:
        first = [engine.step({1: ids[:5]})[1], engine.step({1: ids[5:6]})[1]]
        engine.free(1)
        second = [engine.step({2: [token]})[2] for token in ids[:2]]
    return {n: relative_error(torch.cat(steps), logits[0, :n]) for n, steps in ((6, first), (2, second))}


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="stand-ins"),
        pytest.param({"rig": {"interpret_triton": True}}, id="triton", marks=pytest.mark.slow),
        pytest.param({"env": {"HOST_RIG_COMPILE": "1"}}, id="compiled", marks=pytest.mark.slow),
    ],
)
def test_max_batch_size_of_one(host, options):
    errors = host.call(one_request_after_another, made("dense-vlm-bf16"), **options)
    assert within(errors), errors


def padded_decode(folder):
    """A CUDA graph for two rows replays a batch of one, while request 1 waits in slot 0."""
    ids, logits = expected(folder)
    ids = ids[0].tolist()
    with loaded(folder) as engine:
        engine.step({1: ids[:9], 2: ids[:4]})
        engine.prepare({2: ids[4:5]})
        inputs = engine.host.cache_seq_interface.named_args
        padded = {name: inputs[name].repeat(2, 1) for name in ("input_ids", "position_ids")}
        with torch.inference_mode():
            engine.model._orig_mod(**inputs | padded)
        return relative_error(engine.step({1: ids[9:10]})[1], logits[0, 9])


@releases.except_where(releases.pads_graphs_with_a_request)
def test_graph_padding_leaves_waiting_requests_alone(host, tree):
    assert host.call(padded_decode, made("dense-vlm-bf16")) < 1e-4


def test_a_stateless_op_is_never_served(host):
    with pytest.raises(RemoteError, match=r"state-uncached.*torch_attention"):
        host.call(start, made("dense-vlm-bf16"), transforms={"insert_cached_attention": {"enabled": False}})


def decode_on_meta_tensors():
    """A CUDA graph can't read values, and neither can the meta device. Kernels are left out."""
    import tensorrt_llm._torch.auto_deploy  # noqa: F401

    from trtllm_qwen35.engines.autodeploy.runtime import cached_ops

    kernels = {
        "causal_conv1d_update": lambda x, *args, **kwargs: x,
        "fused_sigmoid_gating_delta_rule_update": lambda v, **kwargs: v,
    }
    with torch.device("meta"), mock.patch.multiple(cached_ops, **kernels):
        column = torch.zeros(4, dtype=torch.int32)
        batch = cached_ops.describe_batch._init_fn(
            column[:2, None], column, column, column, column, column, 64
        )
        x = cached_ops.convolution._init_fn(
            torch.ones(2, 1, 8), torch.ones(8, 1, 4), *batch, torch.ones(5, 8, 3)
        )
        heads, gates, rates = torch.ones(2, 1, 3, 8), torch.ones(2, 1, 3), torch.ones(3)
        inputs = (heads, heads, heads, gates, gates, rates, rates)
        return x.shape, cached_ops.delta_rule._init_fn(*inputs, *batch, torch.ones(5, 3, 8, 8)).shape


def test_decode_reads_no_values(host):
    assert host.call(decode_on_meta_tensors) == ((2, 1, 8), (2, 1, 3, 8))
