"""The host's hybrid cache, with a KV layer for the draft, and replay buffers in place of snapshots."""

import functools
from collections.abc import Callable
from typing import Any

from tensorrt_llm._torch.pyexecutor.mamba_cache_manager import MambaCacheManager
from tensorrt_llm._torch.pyexecutor.resource_manager import KVCacheManager
from tensorrt_llm._torch.speculative import utils

from ....hosts.patching import restoring, wrap
from ....planning.speculation import draft_kv_heads
from ..layers import GatedDeltaNet
from .replay import Replay


def _without_snapshots(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    kwargs.pop("speculative_num_draft_tokens", None)
    original(*args, **kwargs)


def _with_draft_heads(
    draft_heads: list[int], original: Callable[..., Any], *args: Any, **kwargs: Any
) -> None:
    """Host fault: it gives a draft's layers the target's KV heads, which an EAGLE3 draft need not have."""
    heads = kwargs["num_kv_heads"]
    if any(count != heads for count in draft_heads):
        kwargs["num_kv_heads"] = [heads] * len(kwargs["layer_mask"]) + draft_heads
    original(*args, **kwargs)


def create_for_drafts(create: Callable[[], Any], model_engine: Any) -> Any:
    model, config = model_engine.model, model_engine.spec_config
    draft_heads = draft_kv_heads(model.plan)
    with restoring([MambaCacheManager, KVCacheManager, utils]):
        wrap(MambaCacheManager, "__init__", _without_snapshots)
        wrap(KVCacheManager, "__init__", functools.partial(_with_draft_heads, draft_heads))
        # Host fault: it gives MTP a KV layer for each draft token, and uses one.
        utils.get_num_spec_layers = lambda _config: len(draft_heads)
        cache = create()
    if draft_heads:
        # Host fault, in 1.2.0rc1: for MTP it reserves no room for what the later draft passes write.
        cache.num_extra_kv_tokens = config.max_draft_len - 1
    layers = [module for module in model.modules() if isinstance(module, GatedDeltaNet)]
    replay = Replay(cache, layers, model_engine.batch_size, config.max_draft_len + 1)
    for layer in layers:
        layer.replay = replay
    model.speculation.start(cache, replay)
    if hasattr(config, "allow_advanced_sampling"):  # Our sampler replaces the host's.
        config.allow_advanced_sampling = False
    return cache
