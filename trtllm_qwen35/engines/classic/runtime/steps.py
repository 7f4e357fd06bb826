"""Tells a model of ours about each step, after the host has prepared it and outside any CUDA graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ....hosts.patching import wrap_in_process


class Step(NamedTuple):
    """The requests are in the order of the batch. Rows that pad a CUDA graph come last."""

    prompts: Sequence[Any]
    decodes: Sequence[Any]
    attn_metadata: Any
    spec_metadata: Any


def upload(buffer: torch.Tensor, values: torch.Tensor) -> None:
    """Copies `values` into the first rows of a buffer that CUDA graphs read, with no wait for the device."""
    buffer[: len(values)].copy_(values.pin_memory(), non_blocking=True)


def _prepare(original: Callable[..., Any], engine: Any, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
    prepared = original(engine, scheduled, *args, **kwargs)
    inputs = prepared[0]
    for listener in getattr(engine.model, "step_listeners", ()):
        requests = scheduled.context_requests, scheduled.generation_requests
        listener(Step(*requests, inputs["attn_metadata"], inputs.get("spec_metadata")))
    return prepared


@functools.cache
def _adapt_engine() -> None:
    """Wraps the engine on first use, so that without vision or speculation no step passes through us."""
    wrap_in_process("PyTorchModelEngine._prepare_tp_inputs", _prepare)


def listen(model: Any, listener: Callable[[Step], None]) -> None:
    _adapt_engine()
    model.step_listeners = (*getattr(model, "step_listeners", ()), listener)
