"""What pipeline parallelism needs of the host's cache."""

from collections.abc import Callable
from typing import Any

from ...hosts.source import host_source
from .model import Qwen35ForCausalLM


def _host_counts_stages() -> bool:
    return "max_batch_size * mapping.pp_size" in host_source("_torch/pyexecutor/mamba_cache_manager.py")


def state_for_every_stage(
    original: Callable[..., Any], creator: Any, model_engine: Any, *args: Any, **kwargs: Any
) -> Any:
    """Host fault: its scheduler admits a batch for each stage, but the cache has state for one batch."""
    model = model_engine.model
    if not isinstance(model, Qwen35ForCausalLM) or _host_counts_stages():
        return original(creator, model_engine, *args, **kwargs)
    batch_size = creator._max_batch_size
    creator._max_batch_size *= model.model_config.mapping.pp_size
    try:
        return original(creator, model_engine, *args, **kwargs)
    finally:
        creator._max_batch_size = batch_size
