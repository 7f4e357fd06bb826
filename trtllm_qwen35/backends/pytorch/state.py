"""The slots of the host's cache that hold recurrent state."""

import functools
from collections.abc import Callable
from typing import Any

from tensorrt_llm._torch.modules.mamba import PAD_SLOT_ID

from .model import Qwen35ForCausalLM
from .pipeline import state_for_every_stage
from .speculation.cache import create_for_drafts


def _give_padding_no_slot(cache: Any) -> None:
    """Host fault: short of free slots, rows that pad a CUDA graph take those of requests outside the batch.

    One of them may be between two chunks of its prompt. Both decode kernels skip a row with `PAD_SLOT_ID`.
    """
    if not hasattr(cache, "reorder_state_indices_when_padding_requests"):
        return  # `planning.defaults` turns padding off on an earlier host

    def skip_padding(request_size: int, padding_size: int) -> None:
        cache.get_state_indices()[request_size : request_size + padding_size].fill_(PAD_SLOT_ID)

    cache.reorder_state_indices_when_padding_requests = skip_padding


def create_cache(
    original: Callable[..., Any], creator: Any, model_engine: Any, *args: Any, **kwargs: Any
) -> Any:
    create = functools.partial(state_for_every_stage, original, creator, model_engine, *args, **kwargs)
    if not isinstance(model_engine.model, Qwen35ForCausalLM):
        return create()
    cache = create_for_drafts(create, model_engine) if model_engine.model.speculation else create()
    _give_padding_no_slot(cache)
    return cache
