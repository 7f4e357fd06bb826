"""Keeps Transformers to plain PyTorch operations. Its fast paths need Ampere, and it doesn't check."""

import inspect
from types import ModuleType
from typing import Any

_OPTIONAL_KERNELS = (
    "causal_conv1d_fn", "causal_conv1d_update", "chunk_gated_delta_rule",
    "fused_recurrent_gated_delta_rule", "FusedRMSNormGated",
)  # fmt: skip
_DISPATCHERS = (
    "causal_conv1d_fn", "causal_conv1d_update",
    "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule",
)  # fmt: skip


def _undecorated(function: Any) -> Any:
    if hasattr(function, "forward"):  # the `kernels` package makes it a module, which keeps it in a closure
        function = inspect.getclosurevars(function.forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


def use_plain_operations(modeling: ModuleType) -> None:
    """For the whole process, and before a model is built from this module."""
    names = vars(modeling)
    if "FusedRMSNormGated" in names:  # layers choose, when built, whichever of these was imported
        names.update(dict.fromkeys(_OPTIONAL_KERNELS))
    else:  # later, decorators put the kernel in front of each PyTorch function
        names.update({name: _undecorated(names[name]) for name in _DISPATCHERS if name in names})
