"""Workers get the extension, and other models and hosts are left alone."""

import pickle
import sys

import pytest
import torch

from tests.fixtures import expected, made
from tests.host import other_models
from tests.host.conftest import HostProcess, RemoteError
from tests.host.releases import unaided_transformers
from tests.host.scenarios import errors_of, loaded, start, within

DENSE = "dense-vlm-nvfp4-mlp"


def _pickled_models():
    from tensorrt_llm._torch.models.modeling_utils import MODEL_CLASS_MAPPING

    return pickle.dumps({name: cls for name, cls in MODEL_CLASS_MAPPING.items() if "Qwen3_5" in name}), len(
        pickle.loads(pickle.dumps(MODEL_CLASS_MAPPING))
    )


def _remove_the_hook():
    sys.meta_path[:] = [f for f in sys.meta_path if not type(f).__module__.startswith("trtllm_qwen35")]


def _unpickle(models, host_first):
    assert "tensorrt_llm" not in sys.modules
    if host_first:
        import tensorrt_llm  # noqa: F401
    return sorted(pickle.loads(models))


@pytest.mark.slow
@pytest.mark.parametrize(("hook", "host_first"), [(True, False), (False, False), (False, True)])
def test_a_worker_that_unpickles_the_models_can_load_them(host, tree, hook, host_first):
    models, count = host.call(_pickled_models)
    assert count > 30
    with HostProcess(tree, transformers=unaided_transformers(tree), import_host=False) as worker:
        if not hook:
            worker.call(_remove_the_hook)
        assert worker.call(_unpickle, models, host_first) == [
            "Qwen3_5ForCausalLM",
            "Qwen3_5ForConditionalGeneration",
            "Qwen3_5MoeForCausalLM",
            "Qwen3_5MoeForConditionalGeneration",
            "Qwen3_5WithVisionForConditionalGeneration",
        ]
        errors = worker.call(errors_of, made(DENSE), *expected(made(DENSE)))
    assert within(errors), errors


def _behaviour(folder):
    from tensorrt_llm import SamplingParams

    with loaded(
        folder, dtype="auto", kv_cache_config={"enable_block_reuse": False}, max_batch_size=None
    ) as engine:
        logits = [engine.step({0: tokens})[0] for tokens in ([5, 6, 7], [8, 9], [10])]
        stops = engine.llm._prepare_sampling_params(SamplingParams()).stop_token_ids
        classes = [type(module).__qualname__ for module in engine.model.modules()]
        return torch.cat(logits).tolist(), stops, classes, engine.args.max_batch_size


@pytest.mark.slow
def test_other_models_behave_as_without_us(tree, tmp_path):
    folders = [other_models.make_llama(tmp_path / "llama"), other_models.make_qwen3_next(tmp_path / "next")]
    with HostProcess(tree, transformers=unaided_transformers(tree), env={"TRTLLM_QWEN35": "0"}) as without:
        before = [without.call(_behaviour, folder) for folder in folders]
    with HostProcess(tree, transformers=unaided_transformers(tree)) as with_us:
        with_us.call(start, made("moe-text-nvfp4"))
        for folder, behaviour in zip(folders, before, strict=True):
            assert with_us.call(_behaviour, folder) == behaviour
            assert "trtllm-qwen35" not in with_us.output


def _register_on_a_host_without(method):
    _remove_the_hook()
    from tensorrt_llm._torch.models.modeling_qwen3_next import Qwen3NextGatedDeltaNet

    import trtllm_qwen35

    delattr(Qwen3NextGatedDeltaNet, method)
    trtllm_qwen35.register()
    trtllm_qwen35.register()


def test_a_failed_probe_stops_only_qwen3_5_and_names_the_symbol(tree, tmp_path):
    with HostProcess(tree, transformers=unaided_transformers(tree), import_host=False) as process:
        process.call(_register_on_a_host_without, "forward_extend")
        process.call(start, other_models.make_llama(tmp_path))
        with pytest.raises(RemoteError, match=r"host-unsupported.*Qwen3NextGatedDeltaNet\.forward_extend"):
            process.call(start, made(DENSE))
