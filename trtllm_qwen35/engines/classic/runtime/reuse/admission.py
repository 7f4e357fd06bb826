"""Works around two faults that the host's scheduler has only with prefix reuse."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .....hosts.patching import wrap_instance


def _is_waiting(request: Any) -> bool:
    return bool(request.is_context_init_state and request.is_first_context_chunk)


class Admission:
    """Chooses the requests that the host's scheduler sees, and their order."""

    def __init__(self, executor: Any) -> None:
        self._cache = executor.kv_cache_manager
        self._reserves_replies = not executor.model_engine.model.plan.target.options.pauses_requests
        wrap_instance(executor.scheduler, "SimpleScheduler.schedule_request", self._schedule)

    def _blocks(self, tokens: int) -> int:
        return int(-(-min(tokens, self._cache.max_seq_len) // self._cache.tokens_per_block))

    def _reservation(self, request: Any) -> int:
        return self._blocks(request.prompt_len + (request.max_new_tokens if self._reserves_replies else 1))

    def _fitting(self, started: Sequence[Any], waiting: Sequence[Any]) -> Iterator[Any]:
        """Yields the waiting requests for which the KV cache has room.

        From 1.3.0rc5 the scheduler reserves no room for the blocks that a prompt could reuse. Without a
        snapshot the prompt needs them after all, and a full cache would then end the server.
        """
        growth = (self._reservation(request) - self._blocks(request.get_num_tokens(0)) for request in started)
        free = self._cache.get_num_free_blocks() - sum(max(blocks, 0) for blocks in growth)
        for place, request in enumerate(waiting):
            free -= self._reservation(request)
            if free < 0 and (started or place):
                return
            yield request

    def _schedule(self, original: Callable[..., Any], requests: Sequence[Any], *args: Any) -> Any:
        """Puts the requests that have started ahead of those that wait.

        A prompt that waits for another's blocks is overtaken. If it then does not fit, the scheduler stops
        before it reaches the prompts that have started, and nothing ever runs.
        """
        if waiting := [request for request in requests if _is_waiting(request)]:
            started = [request for request in requests if not _is_waiting(request)]
            requests = [*started, *self._fitting(started, waiting)]
        return original(requests, *args)
