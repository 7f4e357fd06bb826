"""The two schedulers. Prompts are chunked by the default policy: first come, first served."""

import collections
from typing import NamedTuple


class RequestIds(set):
    insert, erase = set.add, set.discard


class Chunking(NamedTuple):
    chunking_policy: object
    chunk_unit_size: int


def _policy(policy, *known):
    """Hosts pass a member of their own enum, or the placeholder for the compiled one's."""
    if (name := getattr(policy, "__name__", policy)) not in known:
        raise NotImplementedError(f"the rig's scheduler has only these policies: {known}")
    return name


def _has_started(request):
    is_half_read = request.is_context_init_state and not request.is_first_context_chunk
    return is_half_read or request.is_generation_in_progress_state


def _waiting_rule(requests, blocks):
    """A new prompt waits while another one computes the first block that it would compute."""
    half_read = (request for request in requests if request.is_context_init_state and _has_started(request))
    coming = set(map(blocks.find_new_context_block, half_read))

    def waits(request):
        block = None if _has_started(request) else blocks.find_new_context_block(request)
        is_coming = block is not None and block in coming
        coming.add(block)
        return is_coming

    return waits


class CapacityScheduler:
    def __init__(self, max_num_requests, capacity_scheduler_policy, **_):
        self.policy = _policy(capacity_scheduler_policy, "GUARANTEED_NO_EVICT", "MAX_UTILIZATION")
        self.max_num_requests = max_num_requests

    def __call__(self, requests, blocks, peft_cache_manager):
        requests = [r for r in requests if r.is_context_init_state or r.is_generation_in_progress_state]
        admit = self._without_eviction if self.policy == "GUARANTEED_NO_EVICT" else self._with_pauses
        fitting, paused = admit(requests, blocks, _waiting_rule(requests, blocks))
        return fitting, [], paused

    def _without_eviction(self, requests, blocks, waits):
        """Admits requests while the KV cache has blocks for each one's longest reply."""
        fitting = [r for r in requests if r.is_generation_in_progress_state][: self.max_num_requests]
        free = blocks.free_num_blocks - sum(map(blocks.get_remaining_blocks_to_completion, fitting))
        for request in (r for r in requests if r.is_context_init_state and not waits(r)):
            free -= blocks.get_remaining_blocks_to_completion(request)
            if free < 0 or len(fitting) == self.max_num_requests:
                break
            fitting.append(request)
        return fitting, []

    def _with_pauses(self, requests, blocks, waits):
        """Admits requests that have blocks for one step, and pauses later ones to make room."""
        fitting, paused, free = [], [], blocks.free_num_blocks
        holders = collections.Counter(block for own in blocks.blocks.values() for block in own)
        while requests:
            if waits(request := requests[0]):
                requests = requests[1:]
            elif len(fitting) < self.max_num_requests and blocks.get_needed_blocks_one_step(request) <= free:
                free -= blocks.get_needed_blocks_one_step(request)
                fitting.append(request)
                requests = requests[1:]
            elif started := [place for place, other in enumerate(requests) if _has_started(other)]:
                paused.append(requests[started[-1]])
                requests = requests[: started[-1]]
                holders.subtract(own := blocks.blocks[paused[-1].request_id])
                free += sum(not holders[block] for block in own)
            else:
                break
        return fitting, paused


class MicroBatchScheduler:
    """Picks a step's requests from those admitted, and cuts their prompts into chunks."""

    def __init__(self, ctx_chunk_config, max_context_length):
        self.chunking = None if ctx_chunk_config is None else Chunking(*ctx_chunk_config)
        self.max_context_length = max_context_length
        if self.chunking:
            _policy(self.chunking.chunking_policy, "FIRST_COME_FIRST_SERVED")

    def __call__(self, requests, inflight_ids, max_batch_size, max_num_tokens):
        contexts, generations, room = [], [], max_num_tokens
        for request in requests:
            if request.is_generation_to_complete_state or request.request_id in inflight_ids:
                continue
            tokens = self._tokens_at_once(request)
            if tokens > room:
                break
            room -= tokens
            (contexts if request.is_context_init_state else generations).append(request)
            if len(contexts) + len(generations) == max_batch_size:
                break
        return self._chunked(contexts, room) if self.chunking else contexts, generations

    def _tokens_at_once(self, request):
        if not request.is_context_init_state:
            return 1 + request.num_draft_tokens
        if self.chunking:
            return 0
        if request.prompt_len > self.max_context_length:
            raise RuntimeError(f"the number of context tokens ({request.prompt_len}) exceeds the limit")
        return request.prompt_len

    def _chunked(self, contexts, room):
        """A prompt that doesn't fit gets whole units. With none, it sits this step out."""
        unit = self.chunking.chunk_unit_size
        for request in contexts:
            limit, left = min(room, self.max_context_length), request.context_remaining_length
            request.context_chunk_size = left if left <= limit else limit // unit * unit
            room -= request.context_chunk_size
        scheduled = [request for request in contexts if request.context_chunk_size]
        return sorted(scheduled, key=lambda request: request.is_last_context_chunk)
