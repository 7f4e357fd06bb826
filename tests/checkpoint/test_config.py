"""Which values config.json and the processors' files may hold, and how a refusal names the others."""

import json
import math

import pytest

from trtllm_qwen35 import Qwen35Error
from trtllm_qwen35.checkpoint.config import parse_config
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL, read_json
from trtllm_qwen35.checkpoint.vision_config import parse_vision_config

RAW = read_json(EXAMPLE_MODEL / "config.json")
YARN = {"type": "yarn", "factor": 4}
EXPERTS = {"num_experts": 8, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}


def parse(**changes):
    return parse_config(RAW["text_config"] | changes, "config.json")


@pytest.mark.parametrize("spelling", [128.0, "128", " 128 ", "1.28e2"])
def test_a_number_may_be_quoted(spelling):
    size = parse(hidden_size=spelling).hidden_size
    assert size == 128 and type(size) is int


@pytest.mark.parametrize("key", ["hidden_size", "rms_norm_eps"])
@pytest.mark.parametrize("value", [True, math.nan, math.inf, "inf", 0, -1, "many", [1]])
def test_a_refusal_names_the_key_the_value_and_a_fix(key, value):
    with pytest.raises(Qwen35Error) as caught:
        parse(**{key: value})
    (finding,) = caught.value.findings
    assert (finding.code, finding.place) == ("config-invalid", "config.json")
    assert finding.message.startswith(f"{key} is {value!r}, and must be a ") and key in finding.fix


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (EXPERTS, "num_experts_per_tok is missing"),
        (EXPERTS | {"num_experts_per_tok": 9}, "is 9, and must be a whole number from 1 to 8"),
        ({"rope_scaling": [1]}, "must be an object"),
        ({"rope_scaling": YARN | {"mscale": 1}}, "mscale is 1, and must be absent"),
        ({"rope_scaling": {"partial_rotary_factor": 2}}, "at most 1"),
    ],
)
def test_a_refusal_says_what_is_expected(changes, message):
    with pytest.raises(Qwen35Error, match=message):
        parse(**changes)


def test_null_takes_the_default():
    config = parse(rms_norm_eps=None, layer_types=None, full_attention_interval=None, rope_scaling=None)
    assert config == parse()
    yarn = parse(rope_scaling=YARN | {"original_max_position_embeddings": None, "beta_fast": None}).yarn
    assert dict(yarn) == {"factor": 4, "original_max_position_embeddings": config.max_position_embeddings}


@pytest.mark.parametrize(
    "saved", [{"image_std": [0, 1, 1]}, {"image_mean": [math.nan] * 3}, {"size": 7}, {"max_pixels": "9"}]
)
def test_a_bad_processor_setting_is_named_with_its_file(tmp_path, saved):
    file = tmp_path / "preprocessor_config.json"
    file.write_text(json.dumps(saved))
    with pytest.raises(Qwen35Error) as caught:
        parse_vision_config(tmp_path, RAW, parse())
    (finding,), ((key, value),) = caught.value.findings, saved.items()
    assert (finding.code, finding.place) == ("vision-config-invalid", str(file))
    assert finding.message.startswith(f"{key} is {value!r}, and must be ")
