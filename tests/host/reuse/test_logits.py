"""A prompt that reuses a prefix has Transformers' log-probabilities. Wrong reuse can keep the same tokens."""

import pytest

from tests.host.conftest import RemoteError
from tests.host.reuse import faults, probes
from tests.host.reuse.probes import BLOCK, STEP, ask, in_turn, run, submit, text
from tests.host.speculation import references

EXACT = 2e-5
FIRST = text(0, 330)
P = 320
# The first prompt leaves a snapshot at P. The others end just before it, just after it, and further on.
PROMPTS = [FIRST, FIRST[:P], FIRST[: P + 1], FIRST[:P] + text(1, BLOCK), FIRST[:P] + text(2, 200)]
STARTS = [0, 0, P, P, P]
SETTINGS = {
    "overlap and graphs": {},
    "step by step": {"disable_overlap_scheduler": True, "cuda_graph_config": None},
    "a pool smaller than the context": {"kv_cache_config": {"max_tokens": 896}},
}


def cached(replies):
    return [reply.cached for reply in replies]


@pytest.mark.every_tree
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * bool(o)) for n, o in SETTINGS.items()]
)
def test_warm_prompts(host, folder, error_of, name):
    replies = host.call(run, in_turn, folder, PROMPTS, **SETTINGS[name])
    assert cached(replies) == STARTS and error_of(replies) < EXACT


@pytest.mark.parametrize(
    "method", ["mtp", *(pytest.param(m, marks=pytest.mark.slow) for m in ("eagle3", "ngram"))]
)
def test_with_drafts(host, folder, error_of, method):
    replies = host.call(run, in_turn, folder, PROMPTS, drafts=references.settings_of(method, 3))
    assert cached(replies) == STARTS and error_of(replies) < EXACT


@pytest.mark.slow
def test_on_two_ranks(two_ranks, folder, error_of):
    replies, _ = two_ranks.call(run, in_turn, folder, PROMPTS, tensor_parallel_size=2)
    assert cached(replies) == STARTS and error_of(replies) < EXACT


def _two_replies(llm):
    return probes.replies_of(submit(llm, FIRST, n=2, temperature=1.0, seed=1))


def test_the_second_of_n_replies_waits_for_the_first_ones_snapshot(host, folder, error_of):
    replies = host.call(run, _two_replies, folder)
    assert cached(replies) == [P, P] and error_of(replies) < EXACT
    assert replies[0].tokens != replies[1].tokens


@pytest.mark.slow
def test_it_fails_without_restore(host, folder, error_of):
    assert not error_of(host.call(run, in_turn, folder, PROMPTS[::2], change=faults.no_restore)) < 100 * EXACT


def _interrupted(llm, how):
    """The first prompt is stopped after one chunk, and then sent twice more."""
    executor, done = llm._executor.engine, []

    def interrupt(requests):
        for request in requests:
            if request.context_current_position == STEP and not done:
                done.append(request)
                if how == "cancel":
                    executor.cancel_request(request.py_request_id)
                elif how == "fail":
                    executor._handle_errors("planted", requests=[request])
                else:
                    executor._terminate_request(request)
                    request.pause(executor.max_input_len)

    with probes.before_each_step(llm, interrupt):
        first = submit(llm, text(0, 650), logprobs=20 if how == "pause" else None)
        if how == "fail":
            with pytest.raises(Exception, match="planted"):
                first.result(probes.TIMEOUT)
        else:
            first.result(probes.TIMEOUT)
    assert done
    return [*(probes.replies_of(first) if how == "pause" else ()), *in_turn(llm, [text(0, 650)] * 2)]


@pytest.mark.parametrize(
    "how", ["cancel", *(pytest.param(h, marks=pytest.mark.slow) for h in ("fail", "pause"))]
)
def test_an_interrupted_prompt_leaves_nothing_wrong(host, folder, error_of, how):
    replies = host.call(run, _interrupted, folder, how)
    assert replies[-1].cached == 640 and error_of(replies) < EXACT


@pytest.mark.slow
def test_it_fails_without_silence(host, folder):
    with pytest.raises(RemoteError, match="a published block is written"):
        host.call(run, _interrupted, folder, "cancel", change=faults.no_silence)


SHORT, LONG = text(0, 300), text(0, 300) + text(1, 300)
SMALL_CACHE = {"kv_cache_config": {"max_tokens": 28 * BLOCK}, "cuda_graph_config": None}
# Snapshots are at 288 and 576, in 18 of the cache's 28 blocks. The filler evicts the deepest ones.
EVICTIONS = {"no block": (200, 576), "some blocks": (450, 288), "all blocks": (880, 0)}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * ("some" not in n)) for n in EVICTIONS]
)
def test_evicted_blocks(host, folder, error_of, name):
    filler, start = EVICTIONS[name]
    replies = host.call(run, in_turn, folder, [SHORT, LONG, text(2, filler), LONG, LONG], **SMALL_CACHE)
    assert cached(replies) == [0, 288, 0, start, 576] and error_of(replies) < EXACT


@pytest.mark.slow
def test_it_fails_without_retry(host, folder, error_of):
    prompts = [SHORT, LONG, text(2, 450), LONG]
    assert (
        not error_of(host.call(run, in_turn, folder, prompts, change=faults.no_retry, **SMALL_CACHE))
        < 100 * EXACT
    )


def test_a_full_pool_evicts_a_snapshot_whose_blocks_stay(host, folder, error_of):
    one_snapshot = {"TRTLLM_QWEN35_SNAPSHOT_GIB": "0.0005"}
    replies = host.call(run, in_turn, folder, [FIRST, text(1, 330), FIRST, FIRST], env=one_snapshot)
    assert cached(replies) == [0, 0, 0, P] and error_of(replies) < EXACT


def _kept_apart(llm):
    assert not llm._executor.engine.kv_cache_manager.impl.may_reuse_part_of_a_block
    salted = in_turn(llm, [FIRST] * 5, (None, "a", "a", "b", None))
    whole = submit(llm, FIRST, prompt_logprobs=1, logprobs=None).result(probes.TIMEOUT)
    if hasattr(executor := llm._executor.engine, "reset_prefix_cache"):
        probes.wait_until_idle(llm)
        executor.reset_prefix_cache()
        assert ask(llm, FIRST).cached == 0
    return salted, whole.cached_tokens, len(whole.outputs[0].prompt_logprobs)


@pytest.mark.every_tree
def test_salts_never_share_and_prompt_logprobs_stay_whole(host, folder, error_of):
    salted, *whole = host.call(run, _kept_apart, folder)
    assert cached(salted) == [0, 0, P, 0, P] and error_of(salted) < EXACT
    assert whole == [0, len(FIRST)]


def _two_images(llm):
    import torch

    prompt = "x" * 300 + "<|vision_start|><|image_pad|><|vision_end|>" + "y" * 70
    images = [torch.full((3, 64, 64), shade) for shade in (0.1, 0.9, 0.1)]
    return [ask(llm, {"prompt": prompt, "multi_modal_data": {"image": [image]}}) for image in images]


@pytest.mark.slow
def test_images_bypass_it(host, folder):
    dark, light, again = host.call(
        run, _two_images, folder, env={"TRTLLM_QWEN35_VISION": "1"}, max_seq_len=2048
    )
    assert cached([dark, light, again]) == [0, 0, 0] and dark.logprobs == again.logprobs != light.logprobs


@pytest.mark.slow
def test_it_can_be_turned_off(host, folder):
    options = {"kv_cache_config": {"enable_block_reuse": False}, "max_num_tokens": 512}
    assert cached(host.call(run, in_turn, folder, [FIRST] * 2, **options)) == [0, 0]
