"""The files that `decoding_type: SaveState` writes, against Transformers' `output_hidden_states`."""

import pytest
import torch

from tests.fixtures import expected, made, relative_error
from tests.fixtures.deep import BF16_NAMES, deep, hidden_states
from tests.host.conftest import RemoteError
from tests.host.scenarios import largest, serving, submits_requests

LENGTHS = (70, 9)
# Layers 3 and 7 have full attention, and the others linear attention.
DEFAULT_LAYERS = [1, 3, 4]


def _save(folder, output, layers, **options):
    from tensorrt_llm import SamplingParams
    from tensorrt_llm.llmapi.llm_args import DecodingBaseConfig

    # As `trtllm-serve` reads it from YAML.
    settings = {"decoding_type": "SaveState", "output_directory": str(output), "write_interval": len(LENGTHS)}
    config = DecodingBaseConfig.from_dict(settings | {"eagle3_layers_to_capture": layers})
    with serving(folder, speculative_config=config, **options) as llm:
        for length in LENGTHS if submits_requests(llm) else ():
            llm.generate(expected(folder)[0][0, :length].tolist(), SamplingParams(max_tokens=1))


def assert_saved(output, folder, layers):
    ids, states = expected(folder)[0][0], hidden_states(folder)
    (file,) = output.iterdir()
    for record, length in zip(torch.load(file), LENGTHS, strict=True):
        assert torch.equal(record["input_ids"], ids[:length])
        saved = [*record["aux_hidden_states"].chunk(len(layers), dim=1), record["hidden_state"]]
        # Transformers lists the embeddings first, and the final norm's output last.
        wanted = [*(states[layer + 1] for layer in layers), states[-1]]
        errors = [relative_error(a, b[:length]) for a, b in zip(saved, wanted, strict=True)]
        print("largest error", largest(errors))
        assert all(error < 1e-4 for error in errors), errors


@pytest.mark.parametrize("layers", [None, [6, 0, 3]], ids=["default", "chosen"])
@pytest.mark.parametrize("name", BF16_NAMES)
def test_eagle3_states(host, tmp_path, name, layers):
    host.call(_save, deep(name), tmp_path, layers)
    assert_saved(tmp_path, deep(name), sorted(layers or DEFAULT_LAYERS))


@pytest.mark.parametrize("name", BF16_NAMES)
def test_eagle3_states_tensor_parallel(two_ranks, tmp_path, name):
    switches = {"TRTLLM_QWEN35_VISION": str("vlm" in name)}
    two_ranks.call(_save, deep(name), tmp_path, None, tensor_parallel_size=2, env=switches)
    assert_saved(tmp_path, deep(name), DEFAULT_LAYERS)


@pytest.mark.parametrize("name", ["dense-vlm-bf16", "moe-vlm-bf16"])
def test_eagle3_states_with_images_switched_on(host, tmp_path, name):
    host.call(_save, deep(name), tmp_path, [2, 3], env={"TRTLLM_QWEN35_VISION": "1"})
    assert_saved(tmp_path, deep(name), [2, 3])


@pytest.mark.parametrize(
    ("layers", "options", "words"),
    [
        ([1, 4], {}, "capture-layers.*no layer 4"),
        (None, {}, "capture-layers.*4 layers are too few"),
        ([1], {"enable_chunked_prefill": True}, "capture-unsupported.*chunked prefill"),
    ],
)
def test_eagle3_capture_that_would_save_garbage_is_refused(host, tmp_path, layers, options, words):
    with pytest.raises(RemoteError, match=words):
        host.call(_save, made("dense-text-fp8"), tmp_path, layers, **options)


def test_eagle3_capture_is_refused_across_pipeline_parallel_stages(two_ranks, tmp_path):
    with pytest.raises(RemoteError, match=r"capture-unsupported.*pipeline"):
        two_ranks.call(_save, made("dense-text-fp8"), tmp_path, [1], pipeline_parallel_size=2)
