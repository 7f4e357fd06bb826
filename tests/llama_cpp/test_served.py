"""The real llama-server on our files, against Transformers."""

import json
import re

import httpx
import pytest
import torch
import transformers
from PIL import ImageOps

from tests.convert.helpers import convert, logits_of
from tests.fixtures import NAMES, edited, expected, made, media
from tests.fixtures.word_rule import HINDI, with_qwens_word_rule
from tests.formats.checkpoints import OTHERS, other
from tests.formats.integers import quantized
from tests.llama_cpp.support import logprobs_of, post, serving, serving_file, to_gguf
from trtllm_qwen35 import load_model, open_checkpoint, smoke
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL
from trtllm_qwen35.commands.selftest.selftest import selftest
from trtllm_qwen35.engines.embedded.runtime.vision import with_media
from trtllm_qwen35.hosts.adapters.tokenizer import load_tokenizer
from trtllm_qwen35.layers.media import prepare_prompt
from trtllm_qwen35.layers.tower import embed_media, load_tower

pytestmark = pytest.mark.usefixtures("llama_server")
PLACES = list(range(4, 70, 5))
QUICK = ("moe-vlm-bf16", "moe-text-nvfp4", "moe-vlm-recipe", "moe-text-awq", "dense-text-nvfp4-tied")


def errors_by_place(folder, tmp_path, ids, logits):
    """The error of the log-probabilities, over their spread. The least likely tokens underflow."""
    to_gguf(folder, tmp_path / "m.gguf")
    served, right = logprobs_of(tmp_path / "m.gguf", ids[0], logits.shape[-1], PLACES), logits[0, PLACES]
    right = right.log_softmax(-1)
    difference = torch.where(right > -80, served - right, 0)
    return difference.norm(dim=-1) / (right - right.mean(-1, keepdim=True)).norm(dim=-1)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in (*NAMES, *OTHERS)],
)
def test_log_probabilities(tmp_path, monkeypatch, name):
    """Each product's input is rounded to 8 bits, about 0.5%. The median leaves out a change of experts."""
    monkeypatch.setenv("TRTLLM_QWEN35_FORCE", "1")  # the oracle also describes a damaged AWQ export
    folder = made(name) if name in NAMES else other(name)
    errors = errors_by_place(folder, tmp_path, *expected(folder))
    assert errors.isfinite().all() and errors.median() < (0.005 if name.endswith("bf16") else 0.015)


def test_yarn(tmp_path):
    def stretch(config):
        yarn = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
        config["text_config"]["rope_parameters"] |= yarn

    folder = edited(made("dense-vlm-bf16"), tmp_path / "model", stretch)
    ids, unstretched = expected(folder)
    logits = logits_of(folder, ids)
    assert (logits - unstretched).norm() > 0.01 * logits.norm()
    assert errors_by_place(folder, tmp_path, ids, logits).median() < 0.005


def test_words_are_split_as_the_tokenizer_says(tmp_path):
    folder = with_qwens_word_rule(edited(made("dense-vlm-bf16"), tmp_path / "model"))
    to_gguf(folder, tmp_path / "m.gguf")
    text = f"<|im_start|>{HINDI} It's 12 o'clock.\n\n  Done<|im_end|>"
    right = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json")).encode(text)
    with serving_file(tmp_path / "m.gguf") as server:
        assert post(server, "/tokenize", content=text)["tokens"] == right


@pytest.mark.parametrize("kind", ["bf16", "nvfp4", "int4"])
def test_smoke_passes_on_trained_models(tmp_path, kind):
    folder = convert(EXAMPLE_MODEL, tmp_path / "bf16", dtype="bfloat16")
    if kind == "int4":
        folder, _ = quantized(folder, tmp_path)
    elif kind == "nvfp4":
        folder = EXAMPLE_MODEL
    with serving(folder) as server:
        report = smoke(folder, url=server.url, long_prompt=256)
    assert report.ok, (report.findings, report.agreements)
    assert all(agreement.logprob_error is not None for agreement in report.agreements)


def test_flags_reach_the_server_and_a_repeated_prompt_does_not_stop_it(tmp_path):
    (tmp_path / "opts.yaml").write_text("max_seq_len: 512\ncuda_graph_config: null\n")
    flags = ["--max_batch_size", 2, "--config", tmp_path / "opts.yaml", "--kv_cache_dtype", "fp8"]
    with serving("example", *flags) as server:
        replies = [post(server, "/v1/completions", prompt="The capital of", max_tokens=1) for _ in range(3)]
        assert {reply["model"] for reply in replies} == {str(EXAMPLE_MODEL)}
        assert "llamacpp:prompt_tokens_total" in httpx.get(f"{server.url}/metrics", trust_env=False).text
        log = server.output.seek(0) or server.output.read().decode()
    assert "--parallel 2 --ctx-size 1024" in log and "--cache-type-k q8_0" in log
    assert "ignores them: cuda_graph_config" in log


@torch.no_grad()
def test_images(tmp_path, monkeypatch):
    """Against the embedded engine in float32, which other tests hold to Transformers. Neither resizes."""

    def give_pictures_weight(tensors):
        for name in [name for name in tensors if re.search(r"visual.*norm.?\.weight", name)]:
            tensors[name] += 1

    monkeypatch.setenv("TRTLLM_QWEN35_VISION", "1")
    folder = edited(made("dense-vlm-bf16"), tmp_path / "model", tensors=give_pictures_weight)
    (folder / "preprocessor_config.json").write_text(json.dumps({"min_pixels": 64, "max_pixels": 1 << 20}))
    vision, model = open_checkpoint(folder).vision, load_model(folder, torch.float32)
    picture = media.picture(0, 48, 32)

    def reference(picture):
        text = f"<|im_start|>user\n{media.IMAGE}?<|im_end|>\n<|im_start|>assistant\n"
        prompt = prepare_prompt(text, {"image": [picture]}, vision.config, load_tokenizer(folder).encode)
        embedded = embed_media(load_tower(vision, torch.float32, "cpu"), prompt.patches, prompt.grids)
        with with_media(model, vision.config, embedded, prompt.rows, prompt.positions):
            return model(torch.tensor([prompt.token_ids])).logits[0, -1].log_softmax(-1)

    image = {"type": "image_url", "image_url": {"url": media.data_url(picture)}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": "?"}]}]
    request = {"max_tokens": 1, "logprobs": True, "top_logprobs": 50, "logit_bias": {"a": 100}}
    with serving(folder) as server:
        reply = post(server, "/v1/chat/completions", messages=messages, **request)
    top = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    ids, served = [token["id"] for token in top], torch.tensor([token["logprob"] for token in top])
    right, mirrored = reference(picture)[ids], reference(ImageOps.mirror(picture))[ids]
    assert (served - right).norm() < 0.25 * (mirrored - right).norm()


@pytest.mark.slow
def test_selftest_tests_it_too():
    report = selftest(240)
    assert report.ok and "6 of 6 answers right\nsmoke passed" in dict(report.facts)["llama.cpp"], str(report)
