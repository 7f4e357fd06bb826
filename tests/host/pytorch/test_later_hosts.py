"""1.2.1 and 1.3.0rc6 can only be read. Each double gives a real host a difference that no tree here has."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.fixtures import edited, expected, made
from tests.host.scenarios import errors_of, loaded, within


def initial_state_flags_go_stale():
    from tensorrt_llm._torch.modules.mamba.mamba2_metadata import Mamba2Metadata

    prepare = Mamba2Metadata.prepare

    def later_prepare(self, attn_metadata):
        before = self.has_initial_states.clone()
        prepare(self, attn_metadata)
        if not self.use_initial_states:
            self.has_initial_states.copy_(before)

    return mock.patch.object(Mamba2Metadata, "prepare", later_prepare)


def mlp_is_given_lora_params():
    from trtllm_qwen35.engines.classic.runtime.layers import DenseMlp

    return mock.patch.object(
        DenseMlp, "__call__", lambda self, *a, **k: self.forward(*a, lora_params=None, **k)
    )


@contextlib.contextmanager
def slots_come_with_the_metadata():
    """As with TRTLLM_USE_CPP_MAMBA=1, whose cache gives no slots unless it is told the requests."""
    from trtllm_qwen35.engines.classic.runtime.layers import GatedDeltaNet

    ours, hosts = GatedDeltaNet.forward, GatedDeltaNet.__base__.forward

    def before_ours(self, hidden_states, attn_metadata, mamba_metadata, **kwargs):
        cache = attn_metadata.kv_cache_manager
        mamba_metadata.state_indices, cache._use_cpp = cache.get_state_indices(), True
        cache.get_state_indices = mock.Mock(side_effect=TypeError)
        try:
            return ours(self, hidden_states, attn_metadata, mamba_metadata, **kwargs)
        finally:
            vars(cache).pop("get_state_indices", None)

    def before_the_hosts(self, hidden_states, attn_metadata, *args, **kwargs):
        del attn_metadata.kv_cache_manager.get_state_indices
        return hosts(self, hidden_states, attn_metadata, *args, **kwargs)

    with (
        mock.patch.object(GatedDeltaNet, "forward", before_ours),
        mock.patch.object(GatedDeltaNet.__base__, "forward", before_the_hosts),
    ):
        yield


def the_metadatas_slots_stay_zero():
    """From 1.3.0rc4 the metadata has a tensor of slots, which the default cache does not fill."""
    from tensorrt_llm._torch.modules.mamba.mamba2_metadata import Mamba2Metadata

    return mock.patch.object(Mamba2Metadata, "state_indices", torch.zeros(64, dtype=torch.int32), create=True)


def _errors_with(difference, folder):
    with difference():
        return errors_of(folder, *expected(folder))


@pytest.mark.parametrize(
    "difference",
    [
        initial_state_flags_go_stale,
        mlp_is_given_lora_params,
        slots_come_with_the_metadata,
        the_metadatas_slots_stay_zero,
    ],
)
def test_logits_hold(host, difference):
    errors = host.call(_errors_with, difference, made("dense-text-fp8"))
    assert within(errors), errors


def _config_with(folder, model_kwargs):
    from tensorrt_llm._torch.model_config import ModelConfig

    config = ModelConfig.from_pretrained(str(folder), model_kwargs=model_kwargs).pretrained_config
    return config.rope_theta, config.partial_rotary_factor, config.torch_dtype


@pytest.mark.parametrize("nested", [False, True])
def test_model_kwargs_override_the_config(host, nested):
    rope = {"rope_parameters": {"rope_theta": 5.0}}
    overrides = {"torch_dtype": "float16"} | ({"text_config": rope} if nested else rope)
    assert host.call(_config_with, made("dense-vlm-bf16"), overrides) == (5.0, 0.25, torch.float16)


def _format_with_a_dtype(folder):
    with loaded(folder, dtype="float32") as engine:
        return engine.args.checkpoint_format


def test_a_dtype_leaves_the_format_by_which_later_hosts_find_the_input_processor(host):
    assert host.call(_format_with_a_dtype, made("dense-text-fp8")) == "HF"


def _as_from_rc5(folder):
    """The server's first argument is `generator`, and `LLM.preprocess` prepares the settings a first time."""
    import fastapi
    from tensorrt_llm import SamplingParams

    from trtllm_qwen35.engines.trtllm.runtime.serving.media_gate import refuse_unseen_media
    from trtllm_qwen35.engines.trtllm.runtime.serving.server import add_routes

    def construct(server, generator, model):
        server.generator, server.model, server.app = generator, model, fastapi.FastAPI()

    with loaded(folder) as engine:
        llm, server = engine.llm, SimpleNamespace()
        add_routes(construct, server, generator=llm, model="served")
        once = llm._prepare_sampling_params(SamplingParams(presence_penalty=1.5))
        (attachment,) = llm._prepare_sampling_params(once).logits_processor
        with pytest.raises(RuntimeError, match="media-refused"):
            refuse_unseen_media(
                lambda *_: None, llm, {"prompt": "Hi", "multi_modal_data": {"image": [0]}}, once
            )
        return [route.path for route in server.app.routes], attachment.sampling.presence_penalty


def test_our_routes_and_sampler_fit_the_server_of_rc5(host):
    paths, penalty = host.call(_as_from_rc5, made("dense-text-fp8"))
    assert "/v1/messages" in paths and penalty == 1.5


def _slots_asked_for(cache_source):
    from trtllm_qwen35.engines.classic.runtime import cache

    creator = SimpleNamespace(_max_batch_size=4)
    with (
        mock.patch.object(cache, "host_source", lambda path: cache_source),
        cache._state_for_every_stage(creator, 2),
    ):
        return creator._max_batch_size


def test_slots_are_multiplied_by_the_stages_once(host):
    assert host.call(_slots_asked_for, "") == 8
    assert host.call(_slots_asked_for, "max_num_sequences = max_batch_size * mapping.pp_size") == 8
    assert host.call(_slots_asked_for, "PythonMambaCacheManager(max_batch_size=max_num_sequences)") == 4


def test_values_beyond_fp8s_range_survive_a_calibrated_cache(host, tmp_path):
    def enlarge(tensors):
        stem = "model.language_model.layers.3.self_attn"
        tensors[f"{stem}.v_proj.weight"] *= 1024
        tensors[f"{stem}.o_proj.weight"] /= 1024
        tensors[f"{stem}.k_proj.k_scale"], tensors[f"{stem}.v_proj.v_scale"] = (
            torch.tensor(0.01),
            torch.tensor(16.0),
        )

    folder = edited(made("dense-vlm-bf16"), tmp_path, tensors=enlarge)
    options = {
        "kv_cache_config": {"dtype": "fp8"},
        "attn_backend": "TRTLLM",
        "rig": {"round_activations": True, "sm": 100},
    }
    errors = host.call(errors_of, folder, *expected(folder), **options)
    assert within(errors, 0.03), errors
