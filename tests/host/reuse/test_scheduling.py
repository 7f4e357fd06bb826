"""The host's scheduler with shared prefixes, in a KV cache that is nearly full."""

import random
import time
from unittest import mock

import pytest

from tests.host.conftest import RemoteError
from tests.host.reuse import faults, probes
from tests.host.reuse.probes import BLOCK, run, submit, text
from tests.host.reuse.test_logits import EXACT
from tests.host.serving import soak

slow = pytest.mark.slow
HUNDRED_BLOCKS = {
    "kv_cache_config": {"max_tokens": 100 * BLOCK},
    "max_seq_len": 100 * BLOCK,
    "cuda_graph_config": None,
}


def _finishes(llm, prompts, first=()):
    """Whether every prompt gets its reply.

    It is given up once steps have made no progress for five seconds.
    """
    probes.in_turn(llm, first)
    executor = llm._executor.engine
    with probes.arriving_together(llm):
        results = [submit(llm, prompt, max_tokens=tokens) for prompt, tokens in prompts]
    progress, since = None, time.monotonic()
    time.sleep(0.5)
    while executor.active_requests and time.monotonic() - since < 5:
        now = [(r.context_current_position, r.get_num_tokens(0)) for r in list(executor.active_requests)]
        progress, since = now, since if now == progress else time.monotonic()
        time.sleep(0.05)
    if executor.active_requests and not hasattr(executor, "qwen35_death"):
        for request in list(executor.active_requests):
            executor._terminate_request(request)
        executor.active_requests.clear()
        return False
    return all(len(probes.replies_of(result)[0].tokens) for result in results)


# The second prompt waits for the first one's blocks, and the third overtakes it. Then the second can't fit.
OVERTAKEN = [(text(0, 9 * BLOCK), 1), (text(0, 9 * BLOCK) + text(1, 60 * BLOCK), 1), (text(2, 49 * BLOCK), 1)]


def test_a_prompt_that_was_overtaken_does_not_stall_the_others(host, folder):
    assert host.call(run, _finishes, folder, OVERTAKEN, **HUNDRED_BLOCKS)


@slow
def test_it_stalls_with_the_hosts_own_order(host, folder):
    assert not host.call(run, _finishes, folder, OVERTAKEN, change=faults.hosts_admission, **HUNDRED_BLOCKS)


@slow
def test_a_later_hosts_scheduler_counts_on_blocks_that_have_no_snapshot(host, folder):
    """From 1.3.0rc5. The pool holds one snapshot, which the second of the earlier prompts takes."""
    shared = text(0, 60 * BLOCK)
    first = [[*shared, 0], text(2, 9 * BLOCK + 1)]
    prompts = [(text(3, 45 * BLOCK), 30), (shared + text(1, 5), 1)]
    machine = {"rig": {"expects_reuse": True}, "env": {"TRTLLM_QWEN35_SNAPSHOT_GIB": "0.0005"}}
    options = HUNDRED_BLOCKS | machine | {"max_num_tokens": 2048}
    assert host.call(run, _finishes, folder, prompts, first, **options)
    with pytest.raises(RemoteError, match="the KV cache has no free block"):
        host.call(run, _finishes, folder, prompts, first, change=faults.hosts_admission, **options)


def _together(llm, prompts, max_tokens=3):
    """Returns the replies, and how many prompts each step had."""
    cache, counts = llm._executor.engine.kv_cache_manager, []
    prepare = cache.prepare_resources
    cache.prepare_resources = lambda batch: (counts.append(len(batch.context_requests)), prepare(batch))
    with probes.arriving_together(llm):
        results = [submit(llm, prompt, max_tokens=max_tokens) for prompt in prompts]
    return [probes.replies_of(result)[0] for result in results], counts


@pytest.mark.parametrize("max_tokens", [1, pytest.param(3, marks=slow)])
def test_prompts_that_share_too_little_for_a_snapshot_start_together(host, folder, error_of, max_tokens):
    prompts = [text(0, 2 * BLOCK) + text(seed, 5) for seed in range(1, 6)]
    options = {"max_num_tokens": 512, "max_batch_size": 8, "cuda_graph_config": None}
    replies, counts = host.call(run, _together, folder, prompts, max_tokens, **options)
    assert max(counts) >= 3 and error_of(replies) < EXACT


def test_states_follow_a_batch_that_a_later_host_sorts_again(host, folder, error_of):
    """The second prompt is cut for a snapshot, so it moves in front of the first."""
    options = {"max_num_tokens": 512, "cuda_graph_config": None, "change": faults.last_chunks_come_last}
    replies, counts = host.call(run, _together, folder, [text(1, 20), text(0, 330)], **options)
    assert 2 in counts and error_of(replies) < EXACT


def _without_pinned_memory():
    from trtllm_qwen35.engines.classic.runtime import state

    with mock.patch.object(state.torch, "empty", side_effect=RuntimeError("CUDA error: out of memory")):
        state.pinned_snapshots(mock.Mock(nbytes=1 << 20), [4])


def test_a_pool_that_cannot_be_pinned_names_its_setting(host):
    with pytest.raises(RemoteError, match="TRTLLM_QWEN35_SNAPSHOT_GIB"):
        host.call(_without_pinned_memory)


def _paused(llm):
    executor, paused = llm._executor.engine, []
    pause = executor._pause_requests
    executor._pause_requests = lambda requests: (paused.extend(requests), pause(requests))
    with probes.arriving_together(llm):
        results = [submit(llm, text(seed, 300), max_tokens=60) for seed in (0, 1)]
    return [probes.replies_of(result)[0] for result in results], len(paused)


@slow
@pytest.mark.every_tree
def test_a_request_that_the_scheduler_pauses_goes_on_rightly(host, folder, error_of):
    options = {
        "kv_cache_config": {"max_tokens": 22 * BLOCK},
        "scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"},
        "cuda_graph_config": None,
    }
    replies, pauses = host.call(run, _paused, folder, **options)
    assert pauses and [len(reply.tokens) for reply in replies] == [60, 60] and error_of(replies) < EXACT


def _jobs(count):
    """Each prompt goes on from a part of an earlier one, or from nothing."""
    rng, jobs = random.Random(0), []
    while len(jobs) < count:
        earlier = rng.choice(jobs[-12:]).prompt if jobs and rng.random() < 0.85 else []
        kept = (
            earlier
            if rng.random() < 0.6 and len(earlier) < 170
            else earlier[: rng.randint(0, min(len(earlier), 170))]
        )
        max_tokens = rng.randint(1, 8)
        cancel_after = rng.choice([0, rng.randrange(max_tokens)]) if rng.random() < 0.2 else None
        jobs.append(soak.Job(kept + rng.choices(range(256), k=rng.randint(1, 60)), max_tokens, cancel_after))
    return jobs


def _soak(llm, jobs, replies):
    from trtllm_qwen35.engines.classic.runtime.state import RecurrentState

    with mock.patch.object(
        RecurrentState, "restore", autospec=True, side_effect=RecurrentState.restore
    ) as restore:
        return soak.first_difference(llm, jobs, replies), soak.held_resources(llm), restore.call_count


@pytest.mark.parametrize(
    ("count", "drafts"),
    [
        (30, None),
        pytest.param(300, None, marks=slow),
        pytest.param(120, {"decoding_type": "MTP", "num_nextn_predict_layers": 2}, marks=slow),
    ],
    ids=["short", "long", "mtp"],
)
def test_a_soak_with_shared_prefixes_cancellations_and_small_pools(host, folder, count, drafts):
    jobs, sizes = _jobs(count), {"max_batch_size": soak.CLIENTS, "max_seq_len": 256}
    cold = {"kv_cache_config": {"enable_block_reuse": False}, "max_num_tokens": 256}
    replies = host.call(run, soak.alone, folder, jobs, **sizes, **cold)
    small = {
        "kv_cache_config": {"tokens_per_block": 16, "max_tokens": 1024},
        "max_num_tokens": 64,
        "env": {"TRTLLM_QWEN35_SNAPSHOT_GIB": "0.004"},
    }
    difference, held, hits = host.call(
        run, _soak, folder, jobs, replies, drafts=drafts, change=faults.short_distances, **sizes, **small
    )
    assert (difference, held) == (None, set()) and hits > count / 4
