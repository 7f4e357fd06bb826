"""The host's compiled KV cache, with reuse on and none of its own publishing.

It would publish a whole prompt after the first chunk, and again when the request ends. A cancelled prompt's
blocks, which were never computed, would then pair with another request's good snapshot.
"""

from typing import Any

from tensorrt_llm._torch.pyexecutor.llm_request import LlmRequest
from tensorrt_llm._torch.pyexecutor.resource_manager import KVCacheManagerCpp


class ReusableBlocks(KVCacheManagerCpp):
    """Only the host's Python sees these overrides. Its compiled scheduler takes this as the base class."""

    reuse: Any
    """The `PrefixReuse`, which is made once the cache is."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings | {"enable_block_reuse": True, "enable_partial_reuse": False})

    def add_sequence(self, request_id: int, length: int, beam_width: int, request: Any) -> None:
        if request.is_dummy_request:
            super().add_sequence(request_id, length, beam_width, request)
            return
        for _ in range(length - self.reuse.start(request)):
            self.add_token(request_id)

    def add_prefix(self, request: Any, length: int) -> int:
        """Adds a sequence of `length + 1` tokens, which caps the match. Returns how many tokens matched."""
        super().add_sequence(request.py_request_id, length + 1, 1, request)
        return int(request.prepopulated_prompt_len)

    def publish(self, request: Any, length: int) -> None:
        """Publishes the blocks of the request's first `length` tokens for reuse.

        The host publishes all of a request's tokens but the last, so it gets a request of `length + 1`.
        """
        prefix = LlmRequest(
            request_id=request.py_request_id,
            max_new_tokens=1,
            input_tokens=request.get_tokens(0)[: length + 1],
            sampling_config=request.sampling_config,
            is_streaming=False,
            cache_salt_id=request.cache_salt_id,
            lora_task_id=request.lora_task_id,
        )
        self.store_blocks_for_reuse(request.py_request_id, prefix, False)

    def store_context_blocks(self, request: Any) -> None:
        self.reuse.finish(request)

    def remove_sequence(self, request_id: int, request: Any, pin_blocks: bool) -> Any:
        """Removes the request as if it were a dummy, because the host publishes no blocks of a dummy."""
        self.reuse.finish(request)
        self.reuse.forget(request)
        was_dummy, request.is_dummy_request = request.is_dummy_request, True
        try:
            return super().remove_sequence(request_id, request, pin_blocks)
        finally:
            request.is_dummy_request = was_dummy

    def reset_reuse_state(self) -> None:
        """The host calls this once the weights have changed."""
        self.reuse.clear()
        super().reset_reuse_state()
