"""Each gives a context in which one part of prefix reuse is missing."""

import contextlib
from unittest import mock

_REUSE = "trtllm_qwen35.engines.classic.runtime.reuse"


def no_restore():
    return mock.patch("trtllm_qwen35.engines.classic.runtime.state.RecurrentState.restore", lambda *_: None)


def no_retry():
    """The prompt starts wherever its blocks end, with its deepest snapshot."""

    def match_once(reuse, request, prompt):
        wanted = reuse.index.deepest(prompt)
        reuse._blocks.add_prefix(request, wanted)
        return wanted, wanted + 1

    return mock.patch(f"{_REUSE}.prefixes.PrefixReuse._match", match_once)


@contextlib.contextmanager
def no_silence():
    from trtllm_qwen35.engines.classic.runtime.reuse.blocks import ReusableBlocks

    hosts = ReusableBlocks.__base__

    def remove_sequence(blocks, request_id, request, pin_blocks):
        blocks.reuse.forget(request)
        hosts.remove_sequence(blocks, request_id, request, pin_blocks)

    changes = {"store_context_blocks": hosts.store_context_blocks, "remove_sequence": remove_sequence}
    with mock.patch.multiple(ReusableBlocks, **changes):
        yield


def hosts_admission():
    return mock.patch(f"{_REUSE}.admission.Admission._schedule", lambda _, original, *args: original(*args))


def short_distances():
    """Not a fault: prompts of a few blocks take snapshots."""
    return mock.patch.multiple(
        "trtllm_qwen35.reuse.index", LEAST_SAVING=16, LEAST_SAVING_IN_A_CONVERSATION=16, INTERVAL=64
    )


@contextlib.contextmanager
def last_chunks_come_last():
    """Not a fault: from 1.3.0rc7, the KV cache sorts the batch's prompts again once it has matched them."""
    from tensorrt_llm._torch.pyexecutor.resource_manager import KVCacheManager
    from tensorrt_llm._torch.pyexecutor.scheduler import ScheduledRequests

    prepare = KVCacheManager.prepare_resources

    def sort(batch):
        batch.context_requests = sorted(batch.context_requests, key=lambda r: r.is_last_context_chunk)

    def prepare_and_sort(cache, batch):
        prepare(cache, batch)
        sort(batch)

    with (
        mock.patch.object(ScheduledRequests, "reset_context_requests", sort, create=True),
        mock.patch.object(KVCacheManager, "prepare_resources", prepare_and_sort),
    ):
        yield
