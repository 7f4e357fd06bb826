"""Things that are close to a Qwen3.5 checkpoint, and are not one."""

import json

import pytest

from .support import finding, run_check, with_template


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}, "this is Qwen3,"),
        ({"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"]}, "run trtllm-serve on it"),
        ({"model_type": "qwen3_vl", "architectures": ["Qwen3VLForConditionalGeneration"]}, "Qwen3-VL"),
        ({"model_type": "qwen3_5", "quantization": {"bits": 4, "group_size": 64}}, "MLX"),
        ({"model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCasualLM"]}, "mean Qwen3_5ForCausalLM?"),
        ({"model_type": "qwen3.5", "architectures": ["Qwen3.5ForCausalLM"]}, "mean Qwen3_5ForCausalLM?"),
        ({"model_type": "llama", "draft_vocab_size": 5}, "draft model"),
    ],
)
def test_says_what_it_is(tmp_path, config, words):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert words in str(finding(run_check(tmp_path), "model-unsupported"))


def test_gguf_as_a_file_or_in_a_folder(tmp_path):
    (tmp_path / "q4.gguf").write_bytes(b"GGUF")
    for path in (tmp_path, tmp_path / "q4.gguf"):
        assert "llama.cpp" in finding(run_check(path), "model-unsupported").fix


def test_the_folder_above_the_checkpoint(tmp_path):
    with_template(tmp_path / "checkpoint-500", "")
    assert finding(run_check(tmp_path), "checkpoint-not-found").fix == f"pass {tmp_path}/checkpoint-500"
