"""Inside the steps: the state after each count of accepted tokens, and the drafts' own logits."""

import contextlib
import functools
from unittest import mock

import pytest
import torch

from tests.fixtures import made, relative_error
from tests.host.scenarios import largest, smallest
from tests.host.speculation import probes, references

DENSE, MOE = "dense-vlm-bf16", "moe-vlm-bf16"
K = 3


def state_errors(seen, plain):
    return [
        relative_error(state, wanted)
        for tokens, states in seen.states.items()
        for state, wanted in zip(states, plain.states[tokens], strict=True)
    ]


def draft_errors(logits, name, draft):
    model = references.target(name)
    return [
        relative_error(rows, references.draft_logits(model, draft, tokens, K))
        for tokens, rows in logits.items()
    ]


def draft_of(method, name):
    if method == "eagle3":
        return references.eagle3_draft()[0]
    return references.mtp_head(made(name), references.target(name).config)


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("mtp", MOE),
        ("eagle3", DENSE),
        ("ngram", DENSE),
        pytest.param("mtp", DENSE, marks=pytest.mark.slow),
        pytest.param("eagle3", MOE, marks=pytest.mark.slow),
        pytest.param("ngram", MOE, marks=pytest.mark.slow),
    ],
)
def test_every_count_of_accepted_tokens(host, plain, method, name):
    wanted = plain(made(name))
    seen = host.call(probes.observe, made(name), references.settings_of(method, K), wanted.replies)
    assert seen.accepted == set(range(1, K + 2))
    assert seen.replies == wanted.replies
    assert largest(state_errors(seen, wanted)) < 1e-5
    if method != "ngram":
        assert seen.draft_logits.keys() == seen.states.keys()
        assert largest(draft_errors(seen.draft_logits, name, draft_of(method, name))) < 1e-4


def _commit_every_token():
    from trtllm_qwen35.engines.classic.runtime.state import RecurrentState

    commit = RecurrentState.commit
    return mock.patch.object(
        RecurrentState, "commit", lambda self, accepted: commit(self, accepted * 0 + self.replay.tokens)
    )


@pytest.mark.slow
def test_a_rejected_draft_that_is_committed_shows(host, plain):
    wanted = plain(made(DENSE))
    seen = host.call(probes.observe, made(DENSE), probes.mtp(K), wanted.replies, change=_commit_every_token)
    assert seen.replies != wanted.replies


@contextlib.contextmanager
def _without_the_last_all_reduce(part="mtp"):
    """By default in the head's layer, where no reply would show it."""
    from trtllm_qwen35.engines.classic.runtime.model import Qwen35ForCausalLM

    link = Qwen35ForCausalLM.post_load_weights

    def link_and_break(model):
        link(model)
        getattr(model, part).layers[-1].mlp.down_proj.reduce_output = False

    with mock.patch.object(Qwen35ForCausalLM, "post_load_weights", link_and_break):
        yield


def on_two_ranks(two_ranks, method, name, wanted, **options):
    """The replies, and the errors of the draft's logits. MTP's are divided among the ranks."""
    settings = references.settings_of(method, K)
    first, second = two_ranks.call(
        probes.observe, made(name), settings, wanted.replies, tensor_parallel_size=2, **options
    )
    logits = first.draft_logits
    if method == "mtp":
        logits = {
            tokens: torch.cat((rows, second.draft_logits[tokens]), dim=1) for tokens, rows in logits.items()
        }
    return first.replies, draft_errors(logits, name, draft_of(method, name))


@pytest.mark.parametrize(
    ("method", "name", "options"),
    [
        ("mtp", DENSE, {}),
        pytest.param("mtp", MOE, {}, marks=pytest.mark.slow),
        pytest.param("mtp", MOE, {"moe_expert_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param("eagle3", DENSE, {}, marks=pytest.mark.slow),
    ],
)
def test_two_ranks(two_ranks, plain, method, name, options):
    wanted = plain(made(name))
    replies, errors = on_two_ranks(two_ranks, method, name, wanted, **options)
    assert replies == wanted.replies
    assert largest(errors) < 1e-4


@pytest.mark.slow
def test_a_lost_all_reduce_in_the_head_shows_in_its_logits_alone(two_ranks, plain):
    wanted = plain(made(DENSE))
    replies, errors = on_two_ranks(two_ranks, "mtp", DENSE, wanted, change=_without_the_last_all_reduce)
    assert replies == wanted.replies
    assert smallest(errors) > 1e-2


@pytest.mark.slow
def test_a_lost_all_reduce_in_the_targets_last_layer_changes_the_replies(two_ranks, plain):
    wanted = plain(made(DENSE))
    change = functools.partial(_without_the_last_all_reduce, "model")
    settings = references.settings_of("mtp", K)
    first, _ = two_ranks.call(
        probes.observe, made(DENSE), settings, wanted.replies, tensor_parallel_size=2, change=change
    )
    assert first.replies != wanted.replies
