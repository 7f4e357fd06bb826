"""A request's temperature, top-k and top-p hold under speculation."""

import collections
import math

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.host.speculation import probes
from tests.host.speculation.test_replies import EXAMPLE_SETTINGS
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL


def probabilities(logits, temperature, top_k, top_p):
    for warp in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)):
        logits = warp(None, logits)
    return logits.softmax(-1)


def _sampled(settings, prompt, count, **sampling):
    """The sampled replies, and those of greedy requests that ran beside them."""
    from tensorrt_llm import SamplingParams

    kinds = [SamplingParams(max_tokens=3, ignore_eos=True, **kind) for kind in (sampling, {"temperature": 0})]
    with probes.speculating(EXAMPLE_MODEL, settings, max_batch_size=16, max_num_tokens=128) as llm:
        params = [kinds[i % 9 == 8] for i in range(count * 9 // 8)]
        replies = [
            tuple(r.outputs[0].token_ids)
            for r in llm.generate([prompt] * len(params), params, use_tqdm=False)
        ]
    return [reply for i, reply in enumerate(replies) if i % 9 != 8], set(replies[8::9])


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", ["mtp", *(pytest.param(m, marks=pytest.mark.slow) for m in ("eagle3", "ngram"))]
)
def test_replies_have_the_models_distribution(host, method):
    from transformers import AutoTokenizer

    from examples.make_example_model import load_export

    model, count, temperature = load_export(EXAMPLE_MODEL, round_activations=False).float(), 240, 10.0
    chat = [{"role": "user", "content": "Hi!"}]
    prompt = AutoTokenizer.from_pretrained(EXAMPLE_MODEL).apply_chat_template(
        chat, add_generation_prompt=True, return_dict=False
    )
    chances = {(): 1.0}
    for _ in range(3):
        logits = model(torch.tensor([[*prompt, *reply] for reply in chances]), use_cache=False).logits[:, -1]
        best = probabilities(logits, temperature, 2, 1.0).topk(2)
        chances = {
            (*reply, token): chance * share
            for (reply, chance), tokens, shares in zip(
                chances.items(), best.indices.tolist(), best.values.tolist(), strict=True
            )
            for token, share in zip(tokens, shares, strict=True)
        }
    replies, greedy = host.call(
        _sampled, EXAMPLE_SETTINGS[method], prompt, count, temperature=temperature, top_k=2
    )
    assert greedy == {next(iter(chances))}
    counts = collections.Counter(replies)
    assert counts.keys() <= chances.keys()
    for reply, chance in chances.items():
        assert abs(counts[reply] - count * chance) < 4 * math.sqrt(count * chance * (1 - chance))
