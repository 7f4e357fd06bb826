"""Builds the host's hybrid cache for our model: with state for every stage, and a KV layer for a draft."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from ....hosts.patching import Wrapper, replacing, wrapping
from ....hosts.source import host_source
from ....planning.snapshots import pool_slabs
from ...trtllm.drafting import draft_kv_heads
from .fusion.fuse import fuse
from .layers import GatedDeltaNet
from .model import Qwen35ForCausalLM
from .reuse.admission import Admission
from .reuse.blocks import ReusableBlocks
from .reuse.prefixes import PrefixReuse
from .state import RecurrentState, pinned_snapshots


def _without_snapshots(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    kwargs.pop("speculative_num_draft_tokens", None)
    original(*args, **kwargs)


def _with_draft_heads(
    draft_heads: list[int], original: Callable[..., Any], *args: Any, **kwargs: Any
) -> None:
    """Host faults: it gives a draft's layers the target's KV heads, and from 1.3.0rc4 no layers at all."""
    mask, heads = kwargs["layer_mask"], kwargs["num_kv_heads"]
    if any(count != heads for count in draft_heads):
        kwargs["num_kv_heads"] = [heads] * len(mask) + draft_heads
    kwargs["layer_mask"] = [*mask, *[True] * len(draft_heads)]
    kwargs["num_layers"] += len(draft_heads)
    original(*args, **kwargs)


def _for_drafts(draft_heads: list[int]) -> contextlib.AbstractContextManager[None]:
    wrappers: dict[str, Wrapper] = {
        "MambaCacheManager.__init__": _without_snapshots,
        "KVCacheManager.__init__": functools.partial(_with_draft_heads, draft_heads),
        "get_num_spec_layers": lambda _original, _config: 0,  # The layer mask has them already.
    }
    return wrapping(wrappers)


@contextlib.contextmanager
def _state_for_every_stage(creator: Any, stages: int) -> Iterator[None]:
    """Host fault: its scheduler admits a batch for each stage, but the cache has state for one batch."""
    batch_size = creator._max_batch_size
    if "max_batch_size=max_num_sequences" not in host_source("_torch/pyexecutor/mamba_cache_manager.py"):
        creator._max_batch_size *= stages
    try:
        yield
    finally:
        creator._max_batch_size = batch_size


def create_cache(
    original: Callable[..., Any], creator: Any, model_engine: Any, *args: Any, **kwargs: Any
) -> Any:
    model = model_engine.model
    if not isinstance(model, Qwen35ForCausalLM):
        return original(creator, model_engine, *args, **kwargs)
    draft_heads, reuses = draft_kv_heads(model.plan), model.plan.reuses_prefixes
    with (
        _state_for_every_stage(creator, model.plan.target.options.pp_size),
        _for_drafts(draft_heads) if model.speculation else contextlib.nullcontext(),
        replacing(KVCacheManagerCpp=ReusableBlocks) if reuses else contextlib.nullcontext(),
    ):
        cache = original(creator, model_engine, *args, **kwargs)
    earlier, layers = model.recurrent_state, model.local_modules(GatedDeltaNet)
    # The second cache takes over the first one's pool, because torch never gives pinned memory back.
    slabs = pool_slabs(model.plan) if reuses else ()
    snapshots = earlier.snapshots if earlier else pinned_snapshots(model.plan.state, slabs)
    state = model.recurrent_state = RecurrentState(cache, model.plan.state, layers, snapshots)
    if reuses:
        PrefixReuse(cache, state)
    if earlier is None and model.plan.target.switches.fused:
        fuse(model, model_engine.spec_config.max_draft_len if model.speculation else 0)
    if model.speculation:
        config = model_engine.spec_config
        state.allow_drafts(model_engine.batch_size, config.max_draft_len + 1)
        model.speculation.start(state)
        if draft_heads:  # Host fault, in 1.2.0rc1: it reserves no room for what MTP's later passes write.
            cache.num_extra_kv_tokens = config.max_draft_len - 1
        if hasattr(config, "allow_advanced_sampling"):  # Our sampler replaces the host's.
            config.allow_advanced_sampling = False
    return cache


def guard_admission(original: Callable[..., Any], executor: Any) -> Any:
    """Wraps `start_worker`, the last call before the host's loop runs."""
    if isinstance(getattr(executor.kv_cache_manager, "impl", None), ReusableBlocks):
        Admission(executor)
    return original(executor)


def true_kv_bytes(original: Callable[..., Any], creator: Any) -> Any:
    """Host fault: it leaves out the draft's layer, and takes a rank to hold a fraction of a KV head.

    The cache then grows into the memory that was set aside for activations.
    """
    model = creator._model_engine.model
    if not isinstance(model, Qwen35ForCausalLM):
        return original(creator)
    of_a_stage = original(creator) if model.plan.target.options.pp_size > 1 else 0
    return max(of_a_stage, model.plan.memory.kv_per_token)
