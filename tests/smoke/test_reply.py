import dataclasses
import json

import pytest
import torch

import trtllm_qwen35
from tests.fixtures import edited, made
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL
from trtllm_qwen35.hosts.adapters.tokenizer import load_tokenizer

ANSWERS = json.loads((EXAMPLE_MODEL / "answers.json").read_text())
PROMPT, ANSWER = ANSWERS[0]["prompt"], ANSWERS[0]["answer"]


def codes(report):
    return [finding.code for finding in report.findings]


def update_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


@pytest.mark.parametrize("name", ["dense-vlm-nvfp4-mlp", "dense-text-fp8", "moe-text-nvfp4"])
def test_reply_is_the_oracles(name):
    oracle = json.loads((made(name) / "oracle" / "reply.json").read_text())
    prompt, tokens = oracle["messages"][0]["content"], oracle["token_ids"]
    report = trtllm_qwen35.smoke(made(name), prompt=prompt, max_tokens=len(tokens), dtype=torch.float32)
    assert report.ok
    assert report.reply == load_tokenizer(made(name)).decode(tokens, skip_special_tokens=True)


def test_example_answers_and_stops():
    report = trtllm_qwen35.smoke(EXAMPLE_MODEL, PROMPT)
    assert (report.ok, report.reply, report.findings) == (True, ANSWER, ())
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.reply = ""


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_each_file_can_name_a_stop_token(file, tmp_path):
    folder, tokenizer = edited(EXAMPLE_MODEL, tmp_path), load_tokenizer(EXAMPLE_MODEL)
    *start, last = tokenizer.encode(ANSWER)
    named = (
        {"eos_token": tokenizer.convert_ids_to_tokens(last)}
        if "tokenizer" in file
        else {"eos_token_id": last}
    )
    update_json(folder / file, **named)
    report = trtllm_qwen35.smoke(folder, PROMPT)
    assert (report.reply, report.findings) == (tokenizer.decode(start), ())


def test_empty_reply_is_an_error(tmp_path):
    folder = edited(EXAMPLE_MODEL, tmp_path)
    update_json(folder / "generation_config.json", eos_token_id=load_tokenizer(folder).encode(ANSWER)[0])
    report = trtllm_qwen35.smoke(folder, PROMPT)
    assert (report.ok, codes(report)) == (False, ["reply-empty"])


def test_non_finite_logits_are_an_error(tmp_path):
    folder = edited(
        made("dense-vlm-bf16"), tmp_path, tensors=lambda t: t["lm_head.weight"][5].fill_(torch.nan)
    )
    report = trtllm_qwen35.smoke(folder)
    assert (report.ok, codes(report)) == (False, ["logits-not-finite"])


def test_missing_tensor_is_named(tmp_path):
    name = "model.language_model.norm.weight"
    report = trtllm_qwen35.smoke(edited(made("dense-vlm-bf16"), tmp_path, tensors=lambda t: t.pop(name)))
    assert not report.ok and "norm.weight" in report.findings[0].message


def test_broken_chat_template_is_an_error(tmp_path):
    folder = edited(EXAMPLE_MODEL, tmp_path)
    (folder / "chat_template.jinja").write_text("{% for %}")
    assert codes(trtllm_qwen35.smoke(folder)) == ["template-invalid"]


def test_base_model_continues_the_prompt(tmp_path):
    folder = edited(made("dense-vlm-bf16"), tmp_path)
    (folder / "chat_template.jinja").unlink()
    report = trtllm_qwen35.smoke(folder, max_tokens=4)
    assert report.ok and codes(report)[0] == "template-missing"
    assert codes(trtllm_qwen35.smoke(folder, ""))[-1] == "option-invalid"


def test_another_models_tokenizer_is_an_error(tmp_path):
    folder = edited(made("dense-vlm-bf16"), tmp_path)
    (folder / "tokenizer.json").write_bytes((EXAMPLE_MODEL / "tokenizer.json").read_bytes())
    assert codes(trtllm_qwen35.smoke(folder)) == ["tokenizer-mismatch"]
