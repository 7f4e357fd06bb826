"""The two schedulers, with their default policies: no eviction, and first come, first served."""

from typing import NamedTuple


class RequestIds(set):
    insert, erase = set.add, set.discard


class Chunking(NamedTuple):
    chunking_policy: object
    chunk_unit_size: int


def _require_policy(policy, name):
    """Hosts pass a member of their own enum, or the placeholder for the compiled one's."""
    if getattr(policy, "__name__", policy) != name:
        raise NotImplementedError(f"the rig's scheduler has only the policy {name}")


class CapacityScheduler:
    """Admits requests while the KV cache has blocks for each one's longest reply."""

    def __init__(self, max_num_requests, capacity_scheduler_policy, **_):
        _require_policy(capacity_scheduler_policy, "GUARANTEED_NO_EVICT")
        self.max_num_requests = max_num_requests

    def __call__(self, requests, blocks, peft_cache_manager):
        fitting = [r for r in requests if r.is_generation_in_progress_state][: self.max_num_requests]
        free = blocks.free_num_blocks - sum(map(blocks.get_remaining_blocks_to_completion, fitting))
        for request in (r for r in requests if r.is_context_init_state):
            free -= blocks.get_remaining_blocks_to_completion(request)
            if free < 0 or len(fitting) == self.max_num_requests:
                break
            fitting.append(request)
        return fitting, [], []


class MicroBatchScheduler:
    """Picks a step's requests from those admitted, and cuts their prompts into chunks."""

    def __init__(self, ctx_chunk_config, max_context_length):
        self.chunking = None if ctx_chunk_config is None else Chunking(*ctx_chunk_config)
        self.max_context_length = max_context_length
        if self.chunking:
            _require_policy(self.chunking.chunking_policy, "FIRST_COME_FIRST_SERVED")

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
