import json
import logging

import pytest

from tests.fixtures import made
from tests.smoke.fake_server import Fake, listening
from tests.smoke.streaming import Streaming, ticking
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL


def test_prints_the_reply_alone_on_standard_output(cli):
    result = cli("smoke", "example")
    assert result.exit_code == 0
    assert "Paris" in result.stdout and result.stdout.count("\n") == 1


def test_json_report(cli):
    result = cli("smoke", "example", "--max_tokens", 2, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"]) == (0, True)
    assert cli("smoke", "example").stdout.startswith(report["reply"])
    assert [(f["code"], f["severity"]) for f in report["findings"]] == [("reply-cut", "note")]


def test_refusal_in_text_and_json(cli, tmp_path):
    text, as_json = cli("smoke", tmp_path / "absent"), cli("smoke", tmp_path / "absent", "--json")
    assert (text.exit_code, text.stdout, as_json.exit_code) == (1, "", 1)
    assert text.stderr.startswith("error[checkpoint-not-found]") and "fix:" in text.stderr
    assert json.loads(as_json.stdout)["ok"] is False


def test_folder_named_example_comes_before_the_bundled_model(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example").mkdir()
    result = cli("smoke", "example")
    assert result.exit_code == 1 and str(tmp_path / "example") in result.stderr


def test_force_passes_a_forceable_error(cli):
    words = ("smoke", made("dense-text-nvfp4-awq"), "--max_tokens", 6)
    refused = cli(*words)
    assert refused.exit_code == 1 and "TRTLLM_QWEN35_FORCE" in refused.stderr
    assert cli(*words, "--force").exit_code == 0


def test_against_in_text_and_json(cli):
    words = ("smoke", made("dense-text-fp8"), "--against", made("dense-vlm-bf16"))
    passed, failed = cli(*words), cli(*words, "--tolerance", 0.1, "--json")
    assert passed.exit_code == 0 and "KL divergence" in passed.stdout and "smoke passed" in passed.stdout
    assert failed.exit_code == 1 and json.loads(failed.stdout)["comparison"]["parts_at"]


def test_url_in_text_and_json(cli):
    server = Fake(EXAMPLE_MODEL)
    with listening(server) as url:
        words = ("smoke", "example", "--url", url, "--long_prompt", 0, "--max_tokens", 24, "--model", "mine")
        text, as_json = cli(*words, "--no_parsers"), cli(*words, "--no_parsers", "--json")
    assert text.exit_code == as_json.exit_code == 0 and "alone: by greedy tokens" in text.stdout
    assert [found["top1"] for found in json.loads(as_json.stdout)["agreements"]] == [1, 1]
    assert {(path, body["model"]) for path, body in server.requests} == {("/v1/completions", "mine")}
    assert "speed: not measured, because the server answers HTTP 400" in text.stdout
    assert json.loads(as_json.stdout)["speed"]["tokens_per_second"] is None


def test_speed_in_text_and_json(cli):
    with listening(Streaming(EXAMPLE_MODEL)) as url:
        words = ("smoke", "example", "--url", url, "--long_prompt", 0, "--max_tokens", 24, "--no_parsers")
        with ticking():
            text, as_json = cli(*words), cli(*words, "--json")
    assert "output tokens a second" in text.stdout and "one streamed reply of 24 tokens" in text.stdout
    speed = json.loads(as_json.stdout)["speed"]
    assert speed["output_tokens"] == 24 and speed["tokens_per_second"] and speed["seconds_to_first_token"]


def test_the_wait_is_announced_once_and_standard_output_stays_json(cli, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])  # pytest's own would take the notice
    with listening(lambda *_: (503, "Loading model")) as url:
        waited, at_once = (cli("smoke", "example", "--url", url, "--wait", s, "--json") for s in (0.7, 0))
    assert waited.stderr.count("waiting up to 0.7 seconds") == 1 and "waiting" not in at_once.stderr
    assert waited.exit_code == at_once.exit_code == 1 and json.loads(waited.stdout)["speed"] is None


@pytest.mark.parametrize(
    "words",
    [
        ("--url", ""),
        ("--against", ""),
        ("--url", "", "--against", "example"),
        ("--timeout", 5),
        ("--wait", 5),
        ("--tolerance", 2),
    ],
)
def test_options_that_would_run_another_test_than_was_meant(cli, words):
    assert cli("smoke", "example", *words).exit_code == 2
