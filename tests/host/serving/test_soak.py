"""Hundreds of requests from several clients, each held to the reply that it gets alone."""

import contextlib
import functools

import pytest

from tests.fixtures.deep import deep
from tests.host import releases, scenarios
from tests.host.autodeploy import scenarios as autodeploy
from tests.host.serving import soak, workarounds

slow = pytest.mark.slow

JOBS = soak.jobs(300)
CHUNKED = {"max_num_tokens": 32, "enable_chunked_prefill": True, "kv_cache_config": {"tokens_per_block": 16}}
OPTIONS = {
    "pytorch": {
        "cuda_graph_config": {"enable_padding": True},
        # With these, a half-read prompt may sit out a step in which the others decode.
        "batch_wait_timeout_iters": 2,
        "batch_wait_max_tokens_ratio": 1.0,
    },
    "_autodeploy": {"compile_backend": "torch-cudagraph", "cuda_graph_batch_sizes": [1, 4, 8]},
}


def options(tree, backend):
    sizes = CHUNKED if releases.chunks_prompts(tree, backend) else {"max_num_tokens": 128}
    return {"max_batch_size": soak.CLIENTS, **sizes, **OPTIONS[backend]}


def _serving(backend, folder, options):
    return (scenarios if backend == "pytorch" else autodeploy).serving(folder, **options)


def _alone(*server, jobs=JOBS):
    with _serving(*server) as llm:
        return soak.alone(llm, jobs)


def _soak(server, replies, change=contextlib.nullcontext, jobs=JOBS):
    with change(), _serving(*server) as llm:
        return soak.first_difference(llm, jobs, replies), soak.held_resources(llm)


@pytest.fixture(scope="module")
def run(host, tree, folder):
    @functools.cache
    def replies(backend):
        return host.call(_alone, backend, folder, options(tree, backend))

    return lambda backend, *change: host.call(
        _soak, (backend, folder, options(tree, backend)), replies(backend), *change
    )


@pytest.mark.every_tree
def test_a_short_soak(host, tree, folder):
    server, jobs = ("pytorch", folder, options(tree, "pytorch")), JOBS[:40]
    assert host.call(_soak, server, host.call(_alone, *server, jobs=jobs), jobs=jobs) == (None, set())


@slow
@pytest.mark.parametrize("backend", OPTIONS)
def test_each_reply_is_the_one_served_alone(run, backend):
    assert run(backend) == (None, set())


def always(tree):
    return True


def unless(question):
    return lambda tree: not question(tree)


def pads_with_a_waiting_requests_slot(tree):
    """Only between the chunks of a prompt does the host's loop leave a request with a state out of a step."""
    return releases.chunks_prompts(tree, "_autodeploy") and not releases.pads_graphs_with_a_request(tree)


FAULTS = [
    ("pytorch", workarounds.state_zeroed_on_each_chunk, always),
    ("pytorch", workarounds.stale_flags_kept, always),
    ("pytorch", workarounds.padding_left_on, unless(releases.gives_padding_rows_free_slots)),
    ("pytorch", workarounds.hosts_padding_slots, releases.gives_padding_rows_free_slots),
    ("_autodeploy", workarounds.one_token_prompts_resumed, always),
    (
        "_autodeploy",
        workarounds.later_chunks_started_afresh,
        functools.partial(releases.chunks_prompts, backend="_autodeploy"),
    ),
    ("_autodeploy", workarounds.no_spare_slot, pads_with_a_waiting_requests_slot),
]


@slow
@pytest.mark.parametrize(
    ("backend", "change"),
    [pytest.param(*row, marks=releases.only_where(applies), id=row[1].__name__) for *row, applies in FAULTS],
)
def test_it_fails_without_each_workaround(run, backend, change):
    difference, _ = run(backend, change)
    print(difference)
    assert difference is not None


@slow
@releases.only_where(releases.takes_one_token_for_a_decode)
def test_it_fails_with_one_token_prompts_left_in_place(host, tree):
    """The fault spoils attention for a prompt's earlier tokens, which matters only to a later layer."""
    server, jobs = ("_autodeploy", deep("dense-vlm-bf16"), options(tree, "_autodeploy")), JOBS[:40]
    replies = host.call(_alone, *server, jobs=jobs)
    assert host.call(_soak, server, replies, jobs=jobs)[0] is None
    assert host.call(_soak, server, replies, workarounds.one_token_prompts_left_in_place, jobs)[0] is not None
