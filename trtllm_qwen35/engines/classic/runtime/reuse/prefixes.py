"""Starts each prompt from its deepest snapshot, and takes the snapshots that later prompts will want."""

from collections.abc import Callable
from typing import Any

from .....hosts.patching import wrap_instance
from .....reuse.index import Prefixes, SnapshotIndex
from ....trtllm.runtime.sampling.attachment import attachment_of
from ..state import RecurrentState
from .blocks import ReusableBlocks
from .cached_tokens import note_cached_tokens


class PrefixReuse:
    def __init__(self, cache: Any, state: RecurrentState) -> None:
        self._state = state
        self._blocks: ReusableBlocks = cache.impl
        self._blocks.reuse = self
        self.index = SnapshotIndex(len(state.snapshots), cache.tokens_per_block)
        self._prompts: dict[int, Prefixes] = {}
        wrap_instance(cache, "MambaHybridCacheManager.prepare_resources", self._prepare)

    def _prefixes(self, request: Any) -> Prefixes | None:
        """Returns a prompt's prefixes, or None if it bypasses reuse, as the host's profiling requests do.

        So do prompts with images, whose tokens all look alike, and requests for a prompt's logits, which
        would lack those of the reused part.
        """
        attachment = attachment_of(request)
        if attachment is None or request.py_multimodal_data or request.py_return_context_logits:
            return None
        tokens = request.get_tokens(0)
        owner = request.cache_salt_id, request.lora_task_id
        return self.index.prefixes(tokens, attachment.headers.turns(tokens), owner)

    def start(self, request: Any) -> int:
        """Adds the request's sequence to the KV cache, and returns the length that it has there so far."""
        prompt = self._prefixes(request)
        if prompt is None:
            return self._blocks.add_prefix(request, 0) + 1
        start, allocated = self._match(request, prompt)
        if start:
            self._state.restore(request.py_request_id, self.index.row(prompt, start))
        note_cached_tokens(request, start)
        self.index.begin(prompt, start)
        self._prompts[request.py_request_id] = prompt
        self._cut(request, prompt)
        return allocated

    def _match(self, request: Any, prompt: Prefixes) -> tuple[int, int]:
        """Returns where the prompt starts, and its sequence's length. Blocks may have been evicted."""
        chunk_size = request.context_chunk_size
        while True:
            wanted = self.index.deepest(prompt)
            matched = self._blocks.add_prefix(request, wanted)
            self.index.forget_beyond(prompt, matched)
            if self.index.deepest(prompt) == matched:
                return matched, wanted + 1
            self._blocks.remove_sequence(request.py_request_id, request, False)
            request.context_current_position = 0
            request.context_chunk_size = chunk_size

    def _cut(self, request: Any, prompt: Prefixes) -> None:
        start = request.context_current_position
        end = self.index.chunk_end(prompt, start, start + request.context_chunk_size)
        request.context_chunk_size = end - start

    def _prepare(self, original: Callable[..., Any], scheduled: Any) -> None:
        """Takes each snapshot just before the next chunk. With overlap, later is a step too late."""
        for request in scheduled.context_requests:
            if prompt := self._prompts.get(request.py_request_id):
                length = request.context_current_position
                if self.index.wants(prompt, length):
                    self._state.save(request.py_request_id, self.index.claim(prompt, length))
                    self._blocks.publish(request, length)
                self._cut(request, prompt)
        original(scheduled)
        # From 1.3.0rc7 a batch lists the prompts that are in their last chunk last, and a match or a cut
        # changes which prompts those are.
        if hasattr(scheduled, "reset_context_requests"):
            scheduled.reset_context_requests()
            self._state.reorder(scheduled)

    def finish(self, request: Any) -> None:
        """Publishes a prompt once all of it has been computed.

        The scheduler holds back a prompt whose first new block another is computing. If those blocks never
        appeared, prompts that share a prefix too short for a snapshot would start one in each step.
        """
        prompt = self._prompts.get(request.request_id)
        if prompt and prompt.keys and request.context_remaining_length == 0:
            self._blocks.publish(request, max(prompt.keys))
            self.forget(request)

    def forget(self, request: Any) -> None:
        """Drops a request's prefixes, since a paused request comes back with a longer prompt."""
        self._prompts.pop(request.request_id, None)

    def clear(self) -> None:
        """Drops all snapshots. A half-read prompt has a state from the old weights, so it takes no more."""
        self.index.clear()
        self._prompts.clear()
