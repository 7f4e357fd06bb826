"""The sampler, against Transformers' logits processors and OpenAI's published formula."""

import collections
import dataclasses

import pytest
import torch
import transformers

from trtllm_qwen35.sampling import sampler as sampler_module
from trtllm_qwen35.sampling.sampler import Sampler
from trtllm_qwen35.sampling.settings import Sampling

VOCAB, CPU = 50, torch.device("cpu")
PROMPT, REPLY = [3, 4, 4, 9, 11], [4, 7, 7, 7, 20]
SETTINGS = [
    Sampling(),
    Sampling(temperature=0.6, top_k=20, top_p=0.95, presence_penalty=1.5),
    Sampling(temperature=2, top_p=0.7, frequency_penalty=0.8, presence_penalty=-1),
    Sampling(temperature=1.5, top_k=5, repetition_penalty=1.7, logit_bias={9: 3, 0: -100}),
    Sampling(min_p=0.1, repetition_penalty=0.6),
    Sampling(temperature=3, top_k=30, top_p=0.9, min_p=0.4),
]


def logits_of(*shape, seed=0):
    return 2 * torch.randn(*shape, VOCAB, generator=torch.Generator().manual_seed(seed))


def oracle(logits, sampling, reply):
    """The probabilities of the next token."""
    ids, scores = torch.tensor([PROMPT + reply]), logits[None].clone()
    if bias := sampling.logit_bias:
        scores = transformers.SequenceBiasLogitsProcessor({(t,): float(v) for t, v in bias.items()})(
            ids, scores
        )
    scores = transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(ids, scores)
    for token, count in collections.Counter(reply).items():
        scores[0, token] -= count * sampling.frequency_penalty + sampling.presence_penalty
    for warper in (
        transformers.TemperatureLogitsWarper(float(sampling.temperature)),
        transformers.TopKLogitsWarper(sampling.top_k or VOCAB),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ):
        scores = warper(ids, scores)
    return scores[0].softmax(-1)


def started(batch, reply=REPLY):
    sampler = Sampler(len(batch), VOCAB, CPU)
    for slot, sampling in enumerate(batch):
        sampler.start(slot, sampling, PROMPT, reply)
    return sampler, torch.arange(len(batch))


@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize("sampling", SETTINGS)
def test_draws_have_the_oracles_distribution_at_each_draft(sampling, in_graph, monkeypatch):
    monkeypatch.setattr(sampler_module, "_ROWS_AT_ONCE", 3000)
    count, drafts, logits = 6000, [7, 9], logits_of(3)
    sampler, slots = started([dataclasses.replace(sampling, seed=seed) for seed in range(count)])
    work = sampler.all_work if in_graph else sampler.work_for([sampling])
    tokens, _ = sampler.sample(
        logits.expand(count, -1, -1), slots, torch.tensor([drafts] * count), None, work
    )
    for position in range(3):
        wanted = count * oracle(logits[position], sampling, REPLY + drafts[:position])
        seen = tokens[:, position].bincount(minlength=VOCAB)
        assert not seen[wanted == 0].any()
        assert ((seen - wanted).abs() <= 4.5 * wanted.sqrt() + 1).all()


@pytest.mark.parametrize("sampling", SETTINGS)
def test_the_tokens_that_can_be_drawn_are_exactly_the_oracles(sampling, monkeypatch):
    """Each reply's noise favours one token, which is then drawn unless a filter has removed it."""
    monkeypatch.setattr(sampler_module, "_ROWS_AT_ONCE", VOCAB)
    monkeypatch.setattr(sampler_module, "gumbel_noise", lambda *_: 1e4 * torch.eye(VOCAB)[:, None])
    for seed in range(20):
        (sampler, slots), logits = started([sampling] * VOCAB), logits_of(1, seed=seed)
        work = sampler.work_for([sampling])
        tokens, _ = sampler.sample(logits.expand(VOCAB, -1, -1), slots, torch.empty(VOCAB, 0), None, work)
        kept = oracle(logits[0], sampling, REPLY) > 0
        drawable = tokens[:, 0] == slots
        drawable[0] &= 0 not in sampling.logit_bias or bool(kept[0])
        assert drawable.tolist() == kept.tolist()


def reply_of(batch, drafts_for, length=40):
    """The first reply's tokens, from a model whose logits follow from the last token."""
    table, (sampler, slots), replies = logits_of(VOCAB), started(batch, []), [[1] for _ in batch]
    while len(replies[0]) <= length:
        drafts = torch.tensor([drafts_for(len(reply) - 1) for reply in replies], dtype=torch.long)
        inputs = torch.cat((torch.tensor([reply[-1:] for reply in replies]), drafts), dim=1)
        tokens, kept = sampler.sample(table[inputs], slots, drafts, None, sampler.work_for(batch))
        for reply, new, count in zip(replies, tokens.tolist(), kept.tolist(), strict=True):
            reply += new[:count]
    return replies[0][1 : length + 1]


@pytest.mark.parametrize("sampling", [*SETTINGS, Sampling(temperature=0, frequency_penalty=1)])
def test_a_seed_gives_one_reply_in_any_batch_and_with_any_drafts(sampling):
    sampling = dataclasses.replace(sampling, seed=5)
    alone = reply_of([sampling], lambda _: [])
    assert reply_of([sampling, *SETTINGS], lambda _: []) == alone
    guesses = [token if position % 5 else 0 for position, token in enumerate(alone + [0] * 200)]
    assert reply_of([sampling, *SETTINGS], lambda position: guesses[position : position + 3]) == alone
    assert (reply_of([dataclasses.replace(sampling, seed=6)], lambda _: []) == alone) == sampling.is_greedy


@pytest.mark.parametrize("value", [1e-300, 1e300])
@pytest.mark.parametrize("name", ["temperature", "repetition_penalty"])
def test_an_extreme_setting_keeps_to_the_mask(name, value):
    sampler, slots = started([Sampling(**{name: value}, top_p=0.5)])
    mask = torch.tensor([[[1 << 7, 1 << 3]]], dtype=torch.int32)
    tokens, _ = sampler.sample(logits_of(1, 1), slots, torch.empty(1, 0), mask, sampler.all_work)
    assert tokens.item() in (7, 35)
