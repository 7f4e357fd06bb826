"""Each workaround for a fault of the host, with and without it, and the rules of CUDA graphs."""

import contextlib
import copy
from unittest import mock

import pytest
import torch

from tests.fixtures import edited, expected, made
from tests.host.scenarios import Capturable, errors_of, loaded, within
from tests.reference import transformers_logits


def _errors_without(override, folder, ids, logits, **options):
    """With one of our methods put back to the host's."""
    from trtllm_qwen35.engines.classic.runtime import layers

    name, method = override.split(".")
    ours = getattr(layers, name)
    with mock.patch.object(ours, method, getattr(ours.__base__, method)):
        return errors_of(folder, ids, logits, **options)


def test_chunked_prefill_loses_state_without_our_forward(host):
    folder = made("dense-vlm-bf16")
    errors = host.call(_errors_without, "GatedDeltaNet.forward", folder, *expected(folder))
    assert errors["decode"] < 1e-4 and errors["chunked"] > 0.01


def _attention_output_scales(folder):
    from tensorrt_llm._torch.attention_backend.trtllm import TrtllmAttention

    with (
        loaded(folder, attn_backend="TRTLLM") as engine,
        mock.patch.object(
            TrtllmAttention, "forward", autospec=True, side_effect=TrtllmAttention.forward
        ) as kernel,
    ):
        engine.step({0: [1, 2, 3]})
        return [kernel.call_args.kwargs[key] for key in ("out_scale", "out_scale_sf")]


# tests/host/test_rig.py shows the host's own Qwen3-Next failing here.
@pytest.mark.parametrize("sm", [100, 120])
@pytest.mark.parametrize("name", ["dense-vlm-nvfp4-kv", "dense-vlm-recipe"])
def test_output_gate_with_an_fp8_kv_cache(host, name, sm):
    errors = host.call(errors_of, made(name), *expected(made(name)), attn_backend="TRTLLM", rig={"sm": sm})
    assert within(errors), errors
    assert host.call(_attention_output_scales, made(name)) == [None, None]


def test_three_value_heads_on_a_single_key_head(host, tmp_path):
    def halve_config(config):
        config["text_config"].update(linear_num_key_heads=1, linear_num_value_heads=3)

    def keep_the_first_key_head(tensors):
        qkv = torch.cat([torch.arange(64), 128 + torch.arange(64), 256 + torch.arange(192)])
        for name, tensor in tensors.items():
            if "in_proj_qkv" in name or "conv1d" in name:
                tensors[name] = tensor[qkv]
            elif "out_proj" in name:
                tensors[name] = tensor[:, :192].contiguous()
            elif "linear_attn" in name and "norm" not in name:
                tensors[name] = tensor[: len(tensor) // 2].clone()

    folder = edited(made("dense-vlm-bf16"), tmp_path, halve_config, keep_the_first_key_head)
    arguments = (folder, *transformers_logits(folder))
    errors = host.call(errors_of, *arguments)
    assert within(errors), errors
    assert (
        host.call(_errors_without, "GatedDeltaNet.fix_query_key_value_ordering", *arguments)["prefill"] > 1e-3
    )


def _cache(folder, **options):
    with loaded(folder, **options) as engine:
        cache, quant = engine.cache, engine.model.model_config.quant_config
        return type(cache).__name__, cache.get_ssm_states(0).dtype, quant.kv_cache_quant_algo == "FP8"


def test_the_host_chooses_the_hybrid_cache_with_the_types_in_force(host):
    hybrid = "MambaHybridCacheManager"
    assert host.call(_cache, made("dense-vlm-nvfp4-kv"), dtype="auto") == (hybrid, torch.float32, True)
    assert "float32 recurrent state; kv_cache_config.mamba_ssm_cache_dtype" in host.output
    options = {"dtype": "auto", "kv_cache_config": {"mamba_ssm_cache_dtype": "bfloat16"}}
    assert host.call(_cache, made("moe-text-fp8"), **options) == (hybrid, torch.bfloat16, False)
    assert "bfloat16 recurrent state" in host.output


def _build_repeatedly(folder):
    from tensorrt_llm._torch.model_config import ModelConfig
    from tensorrt_llm._torch.models import AutoModelForCausalLM, modeling_qwen3_next
    from tensorrt_llm._torch.models.modeling_utils import MetaInitException, MetaInitMode

    before, config = dict(vars(modeling_qwen3_next)), ModelConfig.from_pretrained(str(folder))
    with contextlib.suppress(MetaInitException), MetaInitMode():
        AutoModelForCausalLM.from_config(copy.deepcopy(config))
    models = [AutoModelForCausalLM.from_config(config) for _ in range(2)]
    shapes = [{name: (p.shape, p.dtype) for name, p in model.named_parameters()} for model in models]
    return [type(model).__name__ for model in models], shapes, before == vars(modeling_qwen3_next)


def test_construction_is_repeatable_and_leaves_the_host_as_it_was(host):
    classes, (first, second), restored = host.call(_build_repeatedly, made("moe-vlm-recipe"))
    assert classes == ["Qwen35ForCausalLM"] * 2
    assert first == second
    assert restored


def _watch_decode(folder, env, plant=False):
    with loaded(folder, env, dtype="auto", attn_backend="TRTLLM") as engine:
        if plant:
            engine.model.model.layers[1].mlp.register_forward_pre_hook(
                lambda _, x: x[0].max().item() and None
            )
        engine.step({0: [1, 2, 3], 1: [4, 5]})
        inputs = engine.prepare({0: [6], 1: [7]})
        with Capturable() as mode:
            engine.forward(inputs)
        return mode.count, mode.forbidden


@pytest.mark.parametrize("name", ["dense-vlm-recipe", "moe-text-nvfp4"])
def test_decode_never_waits_for_the_device(host, name):
    arguments = (made(name), {"TRTLLM_QWEN35_W4A4": "1"})
    count, forbidden = host.call(_watch_decode, *arguments)
    assert count > 50 and forbidden == []
    assert host.call(_watch_decode, *arguments, plant=True)[1]
