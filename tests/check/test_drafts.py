"""What `check` says about speculation on a classic host."""

import json
import shutil

import pytest
import torch

from tests.check.support import codes, finding, run_check, skeletons
from tests.fixtures import REPOSITORY, SHARED, edited, made
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL

DRAFT = REPOSITORY / "examples" / "eagle3_draft"
MTP = {"decoding_type": "MTP", "num_nextn_predict_layers": 3}
NGRAM = {"decoding_type": "NGram", "max_draft_len": 3, "max_matching_ngram_size": 2}
EAGLE3 = {"decoding_type": "Eagle", "max_draft_len": 3, "speculative_model_dir": str(DRAFT)}


@pytest.fixture
def checked(tmp_path):
    def check(speculation, folder=EXAMPLE_MODEL, more=None, **settings):
        return run_check(
            folder, json.dumps({"speculative_config": speculation, **(more or {})}), tmp_path, **settings
        )

    return check


@pytest.mark.parametrize("speculation", [MTP, NGRAM, EAGLE3])
@pytest.mark.parametrize("release", ["1.2.0rc1", "1.2.1", "1.3.0rc8"])
def test_each_method_passes(checked, speculation, release):
    assert codes(checked(speculation, trtllm=release)) == set()


@pytest.mark.parametrize(
    ("speculation", "more", "code", "fix"),
    [
        (EAGLE3 | {"eagle3_one_model": False}, {}, "speculation-unsupported", "eagle3_one_model: true"),
        (EAGLE3 | {"eagle_choices": [[0], [1]]}, {}, "speculation-unsupported", "eagle_choices: null"),
        (
            MTP | {"use_relaxed_acceptance_for_thinking": True},
            {},
            "speculation-unsupported",
            "thinking: false",
        ),
        (
            {"decoding_type": "DraftTarget"},
            {},
            "speculation-unsupported",
            "decoding_type: MTP",
        ),
        (MTP, {"pipeline_parallel_size": 2}, "speculation-unsupported", "pipeline_parallel_size: 1"),
        (NGRAM, {"attn_backend": "FLASHINFER"}, "speculation-unsupported", "attn_backend: TRTLLM"),
        ({"decoding_type": "NGram", "max_draft_len": 3}, {}, "option-invalid", "max_matching_ngram_size: 3"),
        (EAGLE3 | {"max_draft_len": None}, {}, "option-invalid", "max_draft_len: 3"),
        (EAGLE3 | {"speculative_model_dir": None}, {}, "draft-invalid", "speculative_model_dir: FOLDER"),
        (
            EAGLE3 | {"speculative_model_dir": "/no/such/draft"},
            {},
            "draft-invalid",
            "speculative_model_dir: FOLDER",
        ),
        (EAGLE3 | {"speculative_model_dir": str(EXAMPLE_MODEL)}, {}, "draft-invalid", "use an EAGLE3 draft"),
        (EAGLE3 | {"eagle3_layers_to_capture": [0, 1, 4]}, {}, "capture-layers", "from 0 to 3"),
        (EAGLE3 | {"eagle3_layers_to_capture": [0, 1]}, {}, "draft-mismatch", "trained for this model"),
    ],
)
def test_refusals(checked, speculation, more, code, fix):
    report = checked(speculation, more=more)
    assert codes(report) == {code} and fix in finding(report, code).fix


def test_autodeploy_is_refused(checked):
    assert (
        "--backend pytorch" in finding(checked(NGRAM, backend="_autodeploy"), "speculation-unsupported").fix
    )


def test_mtp_needs_the_head(checked):
    assert codes(checked(MTP, made("dense-text-fp8"))) == {"mtp-missing"}


def test_a_head_that_lacks_a_tensor_is_refused_only_for_mtp(checked, tmp_path):
    folder = edited(EXAMPLE_MODEL, tmp_path / "model", tensors=lambda t: t.pop("mtp.fc.weight"))
    assert "mtp.fc" in finding(checked(MTP, folder), "mtp-missing").message
    assert checked(NGRAM, folder).ok


def test_the_native_spelling_of_mtps_length_is_not_ignored_in_silence(checked):
    report = checked({"decoding_type": "MTP", "max_draft_len": 3})
    assert finding(report, "option-conflict").fix == "num_nextn_predict_layers: 3"


@pytest.mark.parametrize(
    ("changes", "code", "words"),
    [
        (
            {"config": lambda c: c.update(vocab_size=1024)},
            "draft-mismatch",
            "vocab_size is 1024, and the model's is 704",
        ),
        ({"config": lambda c: c.update(hidden_size=256)}, "draft-mismatch", "hidden_size is 256"),
        ({"config": lambda c: c.update(num_key_value_heads=1)}, "draft-mismatch", "128 wide on a rank"),
        ({"config": lambda c: c.update(num_hidden_layers=2)}, "draft-invalid", "num_hidden_layers"),
        ({"config": lambda c: c.update(speculators_config={})}, "draft-invalid", "Speculators"),
        ({"tensors": lambda t: t.pop("d2t")}, "draft-mismatch", "lacks d2t"),
        (
            {"tensors": lambda t: t.update({"fc.bias": torch.zeros(128)})},
            "draft-mismatch",
            "no place for fc.bias",
        ),
    ],
)
def test_a_draft_that_does_not_match(checked, tmp_path, changes, code, words):
    draft = edited(DRAFT, tmp_path / "draft", **changes)
    assert words in finding(checked(EAGLE3 | {"speculative_model_dir": str(draft)}), code).message


def test_a_draft_on_the_hub_is_said_to_be_unread(checked):
    report = checked(EAGLE3 | {"speculative_model_dir": "nobody/no-draft"})
    assert report.ok and finding(report, "not-checked").fix == "hf download nobody/no-draft"


@pytest.mark.slow
def test_the_published_draft_fits_its_own_target_only(checked, tmp_path):
    own, other = skeletons("nvidia-Qwen3.6-35B-A3B-NVFP4", "nvidia-Qwen3.6-27B-NVFP4")
    draft = tmp_path / "draft"
    draft.mkdir()
    shutil.copyfile(SHARED / "published" / "Qwen3.5-35B-A3B-eagle3" / "config.json", draft / "config.json")
    (draft / "pytorch_model.bin").touch()
    speculation = EAGLE3 | {"speculative_model_dir": str(draft)}
    assert codes(checked(speculation, own)) == set()
    assert codes(checked(speculation, other)) == {"draft-mismatch"}


def test_the_name_eagle3_is_refused_on_1_2(checked):
    report = checked(EAGLE3 | {"decoding_type": "Eagle3"}, trtllm="1.2.1")
    assert finding(report, "option-invalid").fix == "speculative_config: {decoding_type: Eagle}"
    assert "option-invalid" not in codes(checked(EAGLE3 | {"decoding_type": "Eagle3"}, trtllm="1.3.0rc6"))
