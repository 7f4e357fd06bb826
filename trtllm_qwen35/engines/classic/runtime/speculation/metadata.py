"""A step with draft tokens, as the linear-attention layers must see it."""

from typing import Any


class WithDrafts:
    """The host's attention metadata, in which only true prompts count as contexts.

    On some GPUs the host gives n-gram drafts to its attention as if they were chunks of a prompt.
    """

    def __init__(self, for_attention: Any, prompts: int, prompt_tokens: int) -> None:
        self.for_attention, self.num_contexts, self.num_ctx_tokens = for_attention, prompts, prompt_tokens

    def __getattr__(self, name: str) -> Any:
        return getattr(self.for_attention, name)


def mark_drafts(metadata: Any) -> Any:
    """Returns the metadata wrapped in `WithDrafts` if any of the step's decodes has several tokens."""
    prompts, lengths = metadata.num_contexts - metadata.num_chunked_ctx_requests, metadata.seq_lens.tolist()
    if all(length == 1 for length in lengths[prompts:]):
        return metadata
    return WithDrafts(metadata, prompts, sum(lengths[:prompts]))
