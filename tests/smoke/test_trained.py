"""Both tests on trained models, whose errors are not those of random ones."""

import pytest
import transformers

import trtllm_qwen35
from tests.fixtures import REPOSITORY, edited
from tests.smoke.fake_server import codes, errors

if transformers.__version__.startswith("4."):
    pytest.skip("the servers and the exports are made with Transformers 5", allow_module_level=True)

from tests.smoke.servers import FAULTS, LAYER_FAULTS, Server, Setup
from tests.smoke.trained import TUNING_TEXT, decoded_example, exported, fine_tuned
from trtllm_qwen35.commands.smoke import texts


@pytest.fixture(scope="module", params=["example", "shared"])
def base(request, tmp_path_factory):
    if request.param == "example":
        return decoded_example(tmp_path_factory.mktemp("trained") / "bf16")
    folder = REPOSITORY.parent / "shared" / "trained" / "bf16"
    return folder if folder.is_dir() else pytest.skip(f"there is no {folder}")


@pytest.fixture(scope="module")
def exports(base, tmp_path_factory):
    return {name: exported(base, name, tmp_path_factory.mktemp(name)) for name in ("fp8", "nvfp4")}


def test_one_matrix_that_is_a_tenth_too_large_is_caught(base):
    assert Server(base).smoke().ok
    assert "server-disagrees" in errors(Server(base, fault=FAULTS["one matrix x 1.1"]).smoke())


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("no final norm offset", "the final norm lacks its offset"),
        pytest.param("last reduction lost", "the all-reduce after the last MLP", marks=pytest.mark.slow),
        pytest.param("RoPE on neighbours", "RoPE pairs neighbouring channels", marks=pytest.mark.slow),
        pytest.param("attention not scaled", "attention scores are not divided", marks=pytest.mark.slow),
        pytest.param("convolution reversed", "the convolution's taps are reversed", marks=pytest.mark.slow),
        pytest.param("A_log not loaded", "A_log is not loaded", marks=pytest.mark.slow),
        ("state lost between chunks", "lost between chunks of 128"),
    ],
)
def test_the_cause_is_named(base, fault, cause):
    report = Server(base, fault=FAULTS[fault]).smoke()
    assert not report.ok and any(
        found.code == "likely-cause" and cause in found.message for found in report.findings
    ), str(report)


@pytest.mark.slow
def test_a_weight_only_server_is_held_to_16_bit_arithmetic(exports):
    honest, weight_only = (
        Server(exports["nvfp4"], Setup(rounds_activations=rounds)).smoke() for rounds in (True, False)
    )
    assert honest.ok and weight_only.ok and "likely-cause" not in codes(honest)
    assert weight_only.agreements[0].smallest_fault < honest.agreements[0].logprob_error


@pytest.mark.slow
def test_a_known_fault_does_not_hide_in_the_allowance_for_rounding(exports):
    fault = FAULTS["in_proj_a and in_proj_b swapped"]
    report = Server(exports["nvfp4"], Setup(rounds_activations=False), fault).smoke()
    assert "server-disagrees" in errors(report) and "in_proj_a and in_proj_b are swapped" in str(report)


@pytest.mark.slow
def test_unscaled_attention_does_not_hide_in_a_fine_tunes_allowance(tmp_path):
    """On this fine-tune, the fault and 4-bit activations both move log-probabilities by about 0.25 nats."""
    tuned = fine_tuned(decoded_example(tmp_path / "base"), tmp_path / "tuned", TUNING_TEXT)
    export = exported(tuned, "nvfp4", tmp_path / "nvfp4")
    report = Server(export, Setup(rounds_activations=False), FAULTS["attention not scaled"]).smoke()
    assert "server-disagrees" in errors(report) and "attention scores are not divided" in str(report)


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """On this fine-tune, 4-bit activations move log-probabilities as far as a fault does."""
    folder = tmp_path_factory.mktemp("noisy")
    tuned = fine_tuned(decoded_example(folder / "base"), folder / "tuned", texts.journal(200), steps=30)
    return exported(tuned, "nvfp4", folder / "nvfp4")


@pytest.mark.parametrize("rounds", [True, False])
def test_a_fault_as_small_as_the_rounding_is_told_from_it(noisy, rounds):
    report = Server(noisy, Setup(rounds_activations=rounds), LAYER_FAULTS["layer 2: MLP x 2"], 0).smoke()
    assert "server-disagrees" in errors(report) and "follow the output of model.layers.2.mlp" in str(report)


def test_a_server_that_says_that_it_does_not_round_gets_no_allowance(noisy):
    setup = Setup(rounds_activations=False, says_what_it_rounds=True)
    report = Server(noisy, setup, FAULTS["one matrix x 1.1"], 0).smoke()
    assert "server-disagrees" in errors(report) and report.agreements[0].arithmetic == "16-bit arithmetic"


def test_doubt_is_met_with_more_tokens_and_else_is_no_pass(noisy):
    report = Server(noisy, long_prompt=0).smoke()
    assert report.ok and report.agreements[0].smallest_fault <= 0.1, str(report)
    assert Server(noisy, Setup(logprobs=False), long_prompt=0).smoke().inconclusive


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_honest_exports_pass(base, exports, name):
    report = trtllm_qwen35.smoke(exports[name], against=base)
    low, high = report.comparison.perplexity.export_interval
    assert report.ok and low < report.comparison.perplexity.export < high, str(report)


@pytest.mark.parametrize(
    ("name", "scale", "factor"),
    [
        ("nvfp4", "weight_scale_2", 1.5),
        ("nvfp4", "input_scale", 0.01),
        ("fp8", "weight_scale", 1.5),
        ("fp8", "input_scale", 0.01),
    ],
)
def test_a_wrong_scale_fails(base, exports, tmp_path, name, scale, factor):
    def spoil(tensors):
        tensors[f"model.language_model.layers.1.mlp.down_proj.{scale}"] *= factor

    report = trtllm_qwen35.smoke(edited(exports[name], tmp_path, tensors=spoil), against=base)
    assert (errors(report), report.comparison.parts_at) == (["export-differs"], "model.layers.1.mlp"), str(
        report
    )


def test_stale_reuse_is_named(base):
    report = Server(base, fault=FAULTS["stale state in reuse"]).smoke()
    assert [found.code for found in report.findings if found.severity == "error"] == ["stale-reuse"], str(
        report
    )
