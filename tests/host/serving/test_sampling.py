"""`LLM.generate` gives the embedded engine's replies, for every setting and however the host runs the model.

`tests/sampling` holds that engine's sampler to Transformers. Here each seed must give the same tokens.
"""

import functools

import pytest
import torch

from tests.api.support import vocabulary_of
from tests.fixtures import edited
from tests.host.autodeploy.scenarios import QUICK
from tests.host.scenarios import SMALL, largest, submits_requests
from tests.host.speculation import probes
from tests.host.speculation.test_replies import EXAMPLE_SETTINGS
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL

slow = pytest.mark.slow
LENGTH, TOP = 20, 3
PROMPT = "<|im_start|>user\nWhat is the capital of France? The capital of<|im_end|>\n<|im_start|>assistant\n"
HOT = {"temperature": 5, "seed": 1}
PATTERN = "The capital of [a-z]{3} is (Paris|Rome)\\."
CASES = {
    "greedy": {"temperature": 0},
    "hot": HOT,
    "another seed": HOT | {"seed": 2},
    "filters": HOT | {"temperature": 9, "top_k": 30, "top_p": 0.8, "min_p": 0.05},
    "presence": {"temperature": 0, "presence_penalty": 20, "ignore_eos": True},
    "frequency": HOT | {"frequency_penalty": -25, "ignore_eos": True},
    "no end token": {"temperature": 0, "end_id": -1},
    "repetition": {"temperature": 0, "repetition_penalty": 30},
    "min_tokens": {"temperature": 0, "min_tokens": 15},
    "bias": HOT | {"bias": {7: 24.0, 9: 24.0}},
    "grammar": {"temperature": 0, "regex": PATTERN},
    "hot grammar": HOT | {"seed": 3} | {"regex": PATTERN},
}


@functools.cache
def embedded_replies():
    """For each case, the tokens, their log-probabilities, and each one's likeliest rivals."""
    from trtllm_qwen35 import load_model
    from trtllm_qwen35.api.generator import Generation, Prompt
    from trtllm_qwen35.engines.embedded.runtime.generation import generate
    from trtllm_qwen35.sampling.grammar_checker import GrammarChecker
    from trtllm_qwen35.sampling.settings import Sampling

    model, vocabulary, replies = load_model(EXAMPLE_MODEL, torch.float32), vocabulary_of(EXAMPLE_MODEL), {}
    checker, prompt = GrammarChecker(vocabulary.source), Prompt(vocabulary.encode(PROMPT))
    for name, case in CASES.items():
        settings = dict(case)
        pattern = settings.pop("regex", None)
        stops = () if settings.pop("ignore_eos", 0) or settings.pop("end_id", 0) else vocabulary.stop_tokens
        grammar = pattern and checker.checked({"type": "regex", "pattern": pattern})
        sampling = Sampling(
            logit_bias=settings.pop("bias", {}), grammar=grammar, stop_tokens=stops, logprobs=TOP, **settings
        )
        outputs = generate(model, Generation(prompt, sampling, LENGTH), vocabulary.source)
        replies[name] = [output.tokens[0] for output in outputs]
    return replies


def _params(case, **more):
    from tensorrt_llm.sampling_params import GuidedDecodingParams, SamplingParams

    settings = dict(case)
    if bias := settings.pop("bias", None):
        settings["embedding_bias"] = torch.tensor([bias.get(token, 0.0) for token in range(10)])
    if pattern := settings.pop("regex", None):
        settings["guided_decoding"] = GuidedDecodingParams(regex=pattern)
    return SamplingParams(max_tokens=LENGTH, include_stop_str_in_output=True, **settings | more)


def _replies_of(llm):
    """The cases run together, with log-probabilities and then without."""
    if not submits_requests(llm):
        return None
    params = [_params(case, **more) for more in ({"logprobs": TOP}, {}) for case in CASES.values()]
    outputs = [result.outputs[0] for result in llm.generate([PROMPT] * len(params), params, use_tqdm=False)]
    logprobs = [
        [{token: one.logprob for token, one in entry.items()} for entry in o.logprobs] for o in outputs
    ]
    return [output.token_ids for output in outputs], logprobs


def _replies(settings, **options):
    with probes.speculating(EXAMPLE_MODEL, settings, **options) as llm:
        return _replies_of(llm)


def _replies_on_autodeploy():
    from tensorrt_llm._torch.auto_deploy import LLM

    with LLM(model=str(EXAMPLE_MODEL), model_kwargs={"dtype": "float32"}, transforms=QUICK, **SMALL) as llm:
        return _replies_of(llm)


def require_the_embedded_replies(replies):
    (tokens, logprobs), wanted = replies, embedded_replies()
    ids = {name: [token.id for token in reply] for name, reply in wanted.items()}
    assert len({tuple(reply) for reply in ids.values()}) == len(CASES), "a setting has no effect here"
    assert (
        dict(zip(CASES, tokens, strict=False)) == ids == dict(zip(CASES, tokens[len(CASES) :], strict=True))
    )
    for entries, reply in zip(logprobs, wanted.values(), strict=False):
        for entry, token in zip(entries, reply, strict=True):
            expected = dict(token.likeliest) | {token.id: token.logprob}
            assert entry.keys() == expected.keys()
            assert largest(abs(entry[key] - value) for key, value in expected.items()) < 1e-3


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (None, {}),
        ("mtp", {}),
        ("ngram", {}),
        pytest.param("eagle3", {}, marks=slow),
        pytest.param(None, {"disable_overlap_scheduler": True}, marks=slow),
        pytest.param("mtp", {"disable_overlap_scheduler": True, "cuda_graph_config": None}, marks=slow),
    ],
    ids=["plain", "mtp", "ngram", "eagle3", "plain, no overlap", "mtp, no overlap or graphs"],
)
@pytest.mark.every_tree
def test_on_the_pytorch_backend(host, method, options):
    require_the_embedded_replies(host.call(_replies, EXAMPLE_SETTINGS.get(method), **options))


def test_on_autodeploy(host):
    require_the_embedded_replies(host.call(_replies_on_autodeploy))


@slow
@pytest.mark.parametrize("method", [None, "mtp"])
def test_with_tensor_parallelism(two_ranks, method):
    require_the_embedded_replies(
        two_ranks.call(_replies, EXAMPLE_SETTINGS.get(method), tensor_parallel_size=2)[0]
    )


def _defaults_and_refusals(folder):
    from tensorrt_llm import SamplingParams

    with probes.speculating(folder, None) as llm:
        for wrong in ({"stop": [""]}, {"no_repeat_ngram_size": 2}, {"min_p": 2}, {"bad_token_ids": [10**6]}):
            with pytest.raises(ValueError, match=r"stop|no_repeat_ngram_size|min_p|1000000"):
                llm.generate(PROMPT, SamplingParams(**wrong))
        params = _params({"seed": 1})
        return [llm.generate(PROMPT, params).outputs[0].token_ids for _ in range(2)]


def test_unset_fields_come_from_the_generation_config_and_bad_ones_end_no_loop(host, tmp_path):
    (edited(EXAMPLE_MODEL, tmp_path) / "generation_config.json").write_text(
        '{"temperature": 5, "eos_token_id": 639}'
    )
    assert (
        host.call(_defaults_and_refusals, tmp_path) == [[token.id for token in embedded_replies()["hot"]]] * 2
    )
