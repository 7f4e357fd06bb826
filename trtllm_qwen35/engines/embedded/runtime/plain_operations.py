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
    # The `kernels` package wraps the function in a module, which keeps it in a closure.
    if hasattr(function, "forward"):
        function = inspect.getclosurevars(function.forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


def use_plain_operations(modeling: ModuleType) -> None:
    """Switches off the process's fast paths. Call this before a model is built from `modeling`."""
    names = vars(modeling)
    if "FusedRMSNormGated" in names:  # When a layer is built, it chooses whichever of these was imported.
        names.update(dict.fromkeys(_OPTIONAL_KERNELS))
    else:  # In later releases, decorators put the kernel in front of each PyTorch function.
        names.update({name: _undecorated(names[name]) for name in _DISPATCHERS if name in names})
