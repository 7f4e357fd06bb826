"""Host fault, after 1.2.0rc1: AutoDeploy takes a prompt or chunk of one token for a decode.

Its ops expect all prompts ahead of all decodes, so one such token misaligns the longer prompts behind it.
And their decode path continues from whatever state the slot holds.
"""

from collections.abc import Callable
from typing import Any

from tensorrt_llm._torch.auto_deploy.custom_ops import attention_interface

from . import ops


def _put_one_token_prompts_last(scheduled_requests: Any) -> None:
    """Sorts the requests in place, because the sampler finds each request's logits by this order."""
    scheduled_requests.context_requests.sort(key=lambda request: request.context_chunk_size == 1)


def _clear_state(caches: Any, row: int) -> None:
    tensors = caches.named_args
    slot = tensors["slot_idx"][row : row + 1].long()
    for name, handler in caches._resource_lookup.items():
        if isinstance(handler, attention_interface.StateResourceHandler):
            tensors[name].index_fill_(0, slot, 0)


def prepare_inputs(
    original: Callable[..., Any], engine: Any, scheduled_requests: Any, *args: Any, **kwargs: Any
) -> Any:
    caches = engine.cache_seq_interface
    if not hasattr(caches, "qwen35_vocab_size"):
        return original(engine, scheduled_requests, *args, **kwargs)
    _put_one_token_prompts_last(scheduled_requests)
    prepared = original(engine, scheduled_requests, *args, **kwargs)
    if ops.uses_hosts_ops():  # our own ops start a new prompt from nothing
        for row, request in enumerate(scheduled_requests.context_requests):
            if request.context_chunk_size == 1 and request.context_current_position == 0:
                _clear_state(caches, row)
    return prepared
