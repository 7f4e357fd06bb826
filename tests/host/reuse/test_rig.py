"""The rig's block tree against the expectations of the host's kvCacheManagerTest.cpp, and its publishing."""

import types

import pytest

from tests.host.rig.bindings.llm_request import LlmRequest
from tests.host.rig.kv_cache import NativeManager

PROMPT = list(range(9))


def manager(blocks, window=16):
    return NativeManager(
        4,
        max_sequence_length=16,
        blocks_per_window={window: (blocks, 0)},
        enable_block_reuse=True,
        enable_partial_reuse=False,
    )


def added(cache, request_id, tokens=PROMPT, salt=None):
    request = LlmRequest(
        request_id=request_id,
        input_tokens=tokens,
        is_streaming=False,
        cache_salt_id=salt,
        sampling_config=types.SimpleNamespace(beam_width=1),
    )
    cache.add_sequence(request_id, len(tokens), 1, request)
    return request


def served(cache, request_id, tokens=PROMPT, salt=None):
    """Returns the position that the prompt started at, and its blocks."""
    request = added(cache, request_id, tokens, salt)
    found = request.context_current_position, list(cache.blocks[request_id])
    for token in (9, 10):
        request.add_new_token(token, 0)
    assert cache.free_num_blocks == cache.max_num_blocks - len(found[1])
    cache.remove_sequence(request_id, request, False)
    assert cache.free_num_blocks == cache.max_num_blocks
    return found


def test_block_manager_reuse():
    cache = manager(8)
    assert [served(cache, 0), served(cache, 1)] == [(0, [0, 1, 2]), (8, [0, 1, 3])]


def test_block_manager_reuse_with_cache_salt_id():
    cache = manager(16)
    assert [served(cache, n, salt=salt) for n, salt in enumerate((None, 12345, 12345, 67890, None))] == [
        (0, [0, 1, 2]),
        (0, [3, 4, 5]),
        (8, [3, 4, 6]),
        (0, [7, 8, 9]),
        (8, [0, 1, 10]),
    ]


@pytest.mark.parametrize(("filler", "position"), [(8, 8), (12, 4), (16, 0)])
def test_the_deepest_blocks_are_evicted_first(filler, position):
    cache = manager(4)
    served(cache, 0)
    served(cache, 1, list(range(100, 100 + filler)))
    assert served(cache, 2)[0] == position


def test_an_evicted_block_takes_its_descendants_along():
    cache = manager(6)
    first, second = added(cache, 0, PROMPT[:5]), added(cache, 1)
    cache.remove_sequence(0, first, False)
    cache.store_context_blocks(second)  # Its second block goes under the other request's first.
    assert cache.tree.match(cache.tree.keys(second, 8)) == [0, 3]
    added(cache, 2, list(range(100, 112)))
    assert not cache.tree.is_published(3)


@pytest.mark.parametrize(("window", "position"), [(16, 8), (12, 0)], ids=["whole", "sliding"])
def test_a_prompt_is_published_before_it_is_computed_unless_the_pool_is_small(window, position):
    cache = manager(8, window)
    cache.store_context_blocks(added(cache, 0))
    assert added(cache, 1).context_current_position == position


def test_a_dummy_request_publishes_nothing():
    cache = manager(8)
    request = added(cache, 0)
    request.is_dummy_request = True
    cache.store_context_blocks(request)
    cache.remove_sequence(0, request, False)
    assert served(cache, 1)[0] == 0
