"""Replies with speculation, as users get them: with CUDA graphs, overlapped steps and several requests."""

import json

import httpx
import pytest

from tests.fixtures import REPOSITORY, edited, made
from tests.host import releases
from tests.host.conftest import HostProcess, Server
from tests.host.scenarios import largest
from tests.host.serving import soak
from tests.host.speculation import probes, references
from tests.host.speculation.test_steps import DENSE, MOE, K, draft_errors
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL

slow = pytest.mark.slow
METHODS = ("mtp", "eagle3", "ngram")
EXAMPLE_SETTINGS = {
    "mtp": probes.mtp(K),
    "eagle3": probes.eagle3(K, REPOSITORY / "examples" / "eagle3_draft"),
    "ngram": probes.ngram(K),
}
ANSWERS = json.loads((EXAMPLE_MODEL / "answers.json").read_bytes())


@slow
@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("name", [DENSE, MOE])
@pytest.mark.parametrize("method", METHODS)
def test_greedy_replies_are_those_without_speculation(host, plain, method, name, k):
    assert (
        host.call(probes.replies, made(name), references.settings_of(method, k)) == plain(made(name)).replies
    )


@slow
@pytest.mark.parametrize("sm", [89, 100])
@pytest.mark.parametrize("method", METHODS)
def test_each_way_in_which_attention_takes_drafts(tree, plain, method, sm):
    with HostProcess(tree, env={"HOST_RIG_SM": str(sm)}) as host:  # the host remembers the first GPU it sees
        assert (
            host.call(probes.replies, made(DENSE), references.settings_of(method, K))
            == plain(made(DENSE)).replies
        )


def _answers(settings, **options):
    """The example's replies, and how many steps each took."""
    from tensorrt_llm import SamplingParams

    with probes.speculating(EXAMPLE_MODEL, settings, **options) as llm:
        chats = [[{"role": "user", "content": case["prompt"]}] for case in ANSWERS]
        prompts = [
            llm.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
            for chat in chats
        ]
        results = llm.generate(prompts, SamplingParams(max_tokens=32), use_tqdm=False)
        return [(r.outputs[0].text, len(r.outputs[0].token_ids), r.decoding_iter) for r in results]


@pytest.mark.parametrize("method", METHODS)
def test_trained_drafts_are_accepted_in_padded_graphs(host, tree, method):
    padding = {"enable_padding": releases.gives_padding_rows_free_slots(tree), "batch_sizes": [4]}
    results = host.call(_answers, EXAMPLE_SETTINGS[method], cuda_graph_config=padding, dtype="auto")
    texts, tokens, steps = zip(*results, strict=True)
    assert list(texts) == [case["answer"] for case in ANSWERS]
    assert sum(steps) < sum(tokens) / (1 if method == "ngram" else 2)


@slow
@pytest.mark.parametrize("method", METHODS)
def test_a_reply_may_fill_the_context(host, method):
    jobs = [soak.Job(list(range(length)), 64 - length, None) for length in (50, 57, 62, 63)]
    wanted = host.call(probes.replies, made(DENSE), None, jobs, max_seq_len=64)
    assert (
        host.call(probes.replies, made(DENSE), references.settings_of(method, K), jobs, max_seq_len=64)
        == wanted
    )


def _alone(jobs):
    with probes.speculating(EXAMPLE_MODEL, None) as llm:
        return soak.alone(llm, jobs)


def _first_difference(settings, jobs, replies):
    with probes.speculating(EXAMPLE_MODEL, settings) as llm:
        return soak.first_difference(llm, jobs, replies)


@slow
@pytest.mark.parametrize("method", METHODS)
def test_under_load_with_cancelled_requests(host, method):
    jobs = soak.jobs(40)
    assert host.call(_first_difference, EXAMPLE_SETTINGS[method], jobs, host.call(_alone, jobs)) is None


def with_a_quantized_head(name, folder):
    """The head's layer becomes a copy of the model's last, which ModelOpt quantized."""
    last, head = "model.language_model.layers.3.", "mtp.layers.0."

    def copy_layer(tensors):
        for old in [old for old in tensors if old.startswith(head)]:
            del tensors[old]
        tensors |= {old.replace(last, head): t.clone() for old, t in tensors.items() if old.startswith(last)}

    def declare(section):
        for key in ("exclude_modules", "ignore"):
            if key in section:
                kept = [pattern for pattern in section[key] if not pattern.startswith("mtp")]
                section[key] = [*kept, "mtp.fc", *(p.replace(last, head) for p in kept if p.startswith(last))]
        layers = section.get("quantized_layers", {})
        layers |= {old.replace(last, head): how for old, how in layers.items() if old.startswith(last)}

    return edited(
        made(name),
        folder,
        lambda c: declare(c["quantization_config"]),
        copy_layer,
        lambda q: declare(q["quantization"]),
    )


@pytest.mark.parametrize(
    ("name", "quantized_head"),
    [
        pytest.param("moe-vlm-recipe", True, marks=slow),
        pytest.param("moe-vlm-recipe", False, marks=slow),
        pytest.param("dense-vlm-nvfp4-kv", True, marks=slow),
        pytest.param("dense-vlm-nvfp4-kv", False, marks=slow),
    ],
)
def test_quantized_targets(host, plain, tmp_path, name, quantized_head):
    folder = with_a_quantized_head(name, tmp_path) if quantized_head else made(name)
    wanted = plain(made(name)).replies
    seen = host.call(probes.observe, folder, probes.mtp(K), wanted, env={"TRTLLM_QWEN35_FUSED": "0"})
    assert seen.replies == wanted
    head = references.mtp_head(folder, references.target(name).config)
    assert largest(draft_errors(seen.draft_logits, name, head)) < 1e-4


@slow
def test_a_head_that_is_rounded_to_int8_drafts_nearly_alike_and_changes_no_reply(host, plain):
    name = "dense-vlm-recipe"
    wanted = plain(made(name)).replies
    seen = host.call(probes.observe, made(name), probes.mtp(K), wanted)
    assert seen.replies == wanted
    head = references.mtp_head(made(name), references.target(name).config)
    assert 1e-4 < largest(draft_errors(seen.draft_logits, name, head)) < 0.05


@slow
@pytest.mark.parametrize("method", METHODS)
def test_trtllm_serve(tree, tmp_path, method):
    file = tmp_path / "opts.yaml"
    file.write_text(
        json.dumps(probes.CHUNKED | {"max_batch_size": 4, "speculative_config": EXAMPLE_SETTINGS[method]})
    )
    with (
        Server(tree, EXAMPLE_MODEL, "--extra_llm_api_options", file) as server,
        httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client,
    ):
        body = {
            "model": "any",
            "messages": [{"role": "user", "content": ANSWERS[0]["prompt"]}],
            "max_tokens": 32,
        }
        reply = client.post("/v1/chat/completions", json=body | {"logprobs": True}).json()["choices"][0]
        assert reply["message"]["content"] == ANSWERS[0]["answer"] and reply["logprobs"]["content"]
