"""`smoke --url` against Transformers behind a small server, right and with symptoms planted."""

import threading
from types import SimpleNamespace

import pytest
import torch

import trtllm_qwen35
from tests.convert.helpers import convert
from tests.engines.test_embedded_server import serving
from tests.fixtures import made
from tests.host.rig import formats
from tests.smoke.fake_server import Fake, codes, errors, listening
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL
from trtllm_qwen35.commands.smoke import rounding, scoring, texts
from trtllm_qwen35.commands.smoke.limits import GAP_LIMITS
from trtllm_qwen35.commands.smoke.prompts import Prompter
from trtllm_qwen35.commands.smoke.replies import Answer
from trtllm_qwen35.commands.smoke.samples import sample_of
from trtllm_qwen35.commands.smoke.verdicts import _loops_alone
from trtllm_qwen35.engines.embedded import DEFAULT_MAX_TOKENS

ANSWER = "The capital of France is Paris."


def smoke(server, folder=EXAMPLE_MODEL, **options):
    with listening(server) as url:
        return trtllm_qwen35.smoke(folder, url=url, **{"max_tokens": 24, "long_prompt": 0, **options})


@pytest.mark.parametrize("ids_for", [("return_token_ids", True), ("detokenize", False), None])
def test_a_right_server_agrees_on_every_token(ids_for):
    server = Fake(EXAMPLE_MODEL)
    server.ids_for = ids_for
    report = smoke(server, long_prompt=128)
    assert (report.ok, report.reply, "text-only" in codes(report)) == (True, ANSWER, ids_for is None)
    assert [found.probe for found in report.agreements] == ["alone", "long prompt", "concurrent"]
    assert all(found.top1 == 1 and found.first_divergence is None for found in report.agreements)
    assert all(body["model"] == "served" and body["temperature"] == 0 for _, body in server.requests[1:])


def test_the_embedded_engine_passes(tmp_path):
    with serving(EXAMPLE_MODEL, tmp_path) as server:
        report = trtllm_qwen35.smoke(EXAMPLE_MODEL, url=f"http://127.0.0.1:{server.port}", long_prompt=128)
    assert (report.ok, report.reply, len(report.agreements)) == (True, ANSWER, 3), str(report)
    assert all((found.method, found.unscored) == ("log-probabilities", 0) for found in report.agreements)
    # A fast machine may write the example's reply too quickly to time, and the basis then says so.
    assert f"streamed reply of {DEFAULT_MAX_TOKENS} tokens" in report.speed.basis


class WithLogprobs(Fake):
    """Its logits are `sharpness` times the right ones, which changes no greedy token."""

    def __init__(self, folder, form, sharpness):
        super().__init__(folder)
        self.form, self.sharpness, self.model = (
            form,
            sharpness,
            trtllm_qwen35.load_model(self.folder, "float32"),
        )
        self.ids_for = {"TensorRT-LLM": ("detokenize", False), "vLLM": Fake.ids_for}.get(form)

    @torch.no_grad()
    def complete(self, body):
        count = body.pop("logprobs", None)
        status, reply = super().complete(body)
        if status != 200 or not count:
            return status, reply
        prompt = self.tokenizer.encode(body["prompt"])
        tokens = self.tokens(prompt, body["max_tokens"])
        logits = self.model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
        values, ids = (part.tolist() for part in (self.sharpness * logits).log_softmax(-1).topk(count))
        places = [
            [
                {"id": one, "token": self.tokenizer.decode(one), "logprob": value}
                for one, value in zip(*place, strict=True)
            ]
            for place in zip(ids, values, strict=True)
        ]
        if self.form == "llama.cpp":
            logprobs = {"content": [rivals[0] | {"top_logprobs": rivals} for rivals in places]}
        else:
            logprobs = {
                "tokens": [rivals[0]["token"] for rivals in places],
                "token_logprobs": [rivals[0]["logprob"] for rivals in places],
                "top_logprobs": [{one["token"]: one["logprob"] for one in rivals} for rivals in places],
            }
        reply["choices"][0]["logprobs"] = logprobs
        return status, reply


@pytest.fixture(scope="module")
def decoded(tmp_path_factory):
    return convert(EXAMPLE_MODEL, tmp_path_factory.mktemp("decoded") / "bf16", dtype="bfloat16")


@pytest.mark.parametrize("sharpness", [1, 1.1])
@pytest.mark.parametrize("form", ["TensorRT-LLM", "vLLM", "SGLang", "llama.cpp"])
def test_logprobs_show_a_fault_that_changes_no_token(decoded, form, sharpness):
    server = WithLogprobs(decoded, form, sharpness)
    report = smoke(server, server.folder, max_tokens=8, parsers=False)
    found = report.agreements[0]
    assert (found.method, found.top1) == ("log-probabilities", 1)
    assert errors(report) == ([] if sharpness == 1 else ["server-disagrees"])


class Planted(Fake):
    def __init__(self, change, ids=True):
        super().__init__(EXAMPLE_MODEL)
        self.change, self.ids_for = change, Fake.ids_for if ids else None

    def tokens(self, ids, max_tokens):
        return tuple(self.change(ids, super().tokens(ids, max_tokens)))[:max_tokens]


def token(word):
    (one,) = Fake(EXAMPLE_MODEL).tokenizer.encode(word)
    return one


@pytest.mark.parametrize("ids", [True, False])
def test_the_first_wrong_token_is_named(ids):
    paris, rome = token(" Paris"), token(" Rome")
    report = smoke(Planted(lambda _, reply: [rome if t == paris else t for t in reply], ids))
    first = report.agreements[0].first_divergence
    assert errors(report) == ["server-disagrees"]
    assert (first.position, first.token, first.expected) == (5, " Rome", " Paris")


@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.parametrize(("word", "code"), [("!", "token-zero-run"), (" Paris", "repetition")])
def test_degenerate_replies(word, code, ids):
    repeated = [token(word)] * 99
    assert errors(smoke(Planted(lambda *_: repeated, ids))) == ["server-disagrees", code]


@pytest.mark.parametrize("ids", [True, False])
def test_running_past_the_end_of_the_turn(ids):
    server = Planted(lambda _, reply: reply, ids)
    server.stop = server.tokenizer.pad_token_id
    report = smoke(server, parsers=False, max_tokens=12)
    assert "turn-overrun" in errors(report) and str(server.tokenizer.eos_token_id) in str(report)


def test_a_fault_of_long_prompts_alone():
    report = smoke(Planted(lambda ids, reply: reply[::-1] if len(ids) > 128 else reply), long_prompt=128)
    assert errors(report) == ["long-prompt-differs"]


def test_a_fault_of_concurrent_requests_alone():
    asked, meeting = set(), threading.Barrier(2)

    class SharingState(Fake):
        def tokens(self, ids, max_tokens):
            request, reply = (*ids, max_tokens), super().tokens(ids, max_tokens)
            if max_tokens > 2 and request in asked:
                meeting.wait(60)  # breaks unless the requests really overlap
                return (*reply[-2::-1], reply[-1])
            asked.add(request)
            return reply

    server = SharingState(EXAMPLE_MODEL)
    assert errors(smoke(server, parsers=False)) == ["concurrency-differs"]


@pytest.mark.parametrize(
    ("status", "ok", "code"), [(400, True, "long-prompt-refused"), (500, False, "server-error")]
)
def test_a_server_that_takes_no_long_prompt(status, ok, code):
    right = Fake(EXAMPLE_MODEL)
    report = smoke(
        lambda h, body: (status, "no") if "On day" in str(body) else right(h, body), long_prompt=128
    )
    assert report.ok == ok and code in codes(report) and report.agreements[0].top1 == 1


def test_unreadable_text_proves_nothing():
    broken = Fake(EXAMPLE_MODEL).tokenizer.encode("\u00e9")[1]  # the second half of a character
    report = smoke(Planted(lambda *_: [broken] * 8, ids=False), parsers=False)
    assert errors(report) == ["too-few-tokens"] and report.agreements[0].unscored > 0
    assert report.inconclusive and not report.ok


def test_tokens_of_a_larger_vocabulary():
    assert errors(smoke(Fake(EXAMPLE_MODEL), made("dense-vlm-bf16"))) == ["server-disagrees"]


def test_text_that_encodes_differently_is_not_held_against_a_server():
    """A model that spells a word letter by letter, which its tokenizer never would."""
    checkpoint = trtllm_qwen35.open_checkpoint(EXAMPLE_MODEL)
    prompter = Prompter(checkpoint)
    prompt, pieces = prompter.plain(texts.OPENINGS[0]), [token(letter) for letter in "Paris"]
    text = prompter.decode(*pieces)
    assert prompter.encode(text) != tuple(pieces)

    def gaps(logits, answer):
        return scoring._score(sample_of(prompt, answer, prompter), iter(logits), prompter)

    spelling = torch.eye(prompter.vocab_size)[pieces]
    assert gaps(spelling, Answer("", "length", token_ids=tuple(pieces))).gaps == (0,) * 5
    scored = gaps(spelling, Answer(text, "length"))
    assert not any(scored.gaps) and scored.unscored
    assert any(gaps(spelling, Answer("Rome", "length")).gaps)


def test_a_random_models_broken_text_is_not_held_against_a_server():
    server = Fake(made("dense-vlm-bf16"))
    server.ids_for = None
    found = smoke(server, server.folder, max_tokens=8, parsers=False).agreements[0]
    assert found.max_gap == 0 and found.tokens and found.unscored


@pytest.mark.parametrize(
    ("gap", "own_gap", "allowed"), [(0.03, 0, True), (0.1, 0.02, False), (0.1, 0.05, True), (1, 1, False)]
)
def test_limits_follow_the_rounded_reference_up_to_a_point(gap, own_gap, allowed):
    assert GAP_LIMITS[4].widened([own_gap] * 100).allow([gap] * 100) is allowed


def test_rounding_is_the_rigs():
    x = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))
    x *= 448 / x.abs().amax(-1, keepdim=True)
    torch.testing.assert_close(rounding.fp8(x), x.to(torch.float8_e4m3fn).float())
    packed, scales = formats.to_nvfp4(6 * x, swizzled=False)
    torch.testing.assert_close(
        rounding.nvfp4(6 * x), formats.from_nvfp4(packed.clone(), scales, swizzled=False)
    )


def test_a_loop_that_the_reference_would_leave_fails_within_any_limits():
    sample = SimpleNamespace(tokens=(5, 6) * 15)
    limits = GAP_LIMITS[4]
    assert _loops_alone(SimpleNamespace(sample=sample, gaps=(0.3, 0.0) * 15), limits)
    assert not _loops_alone(SimpleNamespace(sample=sample, gaps=(0.3,) + (0.0,) * 29), limits)
