"""Stand-ins are real dispatcher ops, so a dispatch mode sees each as one call, as it would on a GPU."""

import torch

from .. import hooks
from ..config import settings
from ..kernel import launch

_libraries = {name: torch.library.Library(name, "FRAGMENT") for name in ("trtllm", "tensorrt_llm")}
_overrides = {}
_signatures = {}


def _implement(namespace, name, function, key):
    _libraries[namespace].impl(name, launch(name)(function), key)


def native(signature, namespace="trtllm"):
    """Define an op that the host's compiled library would."""

    def register(function):
        _libraries[namespace].define(function.__name__ + signature)
        # Not "CPU": an op without tensor arguments has no device.
        _implement(namespace, function.__name__, function, "CompositeExplicitAutograd")
        return function

    return register


def override(function):
    """Give a stand-in to an op that the host defines in Python around native code."""
    _overrides[function.__name__] = function
    return function


def native_or_override(signature):
    """For an op that some hosts compile, with this signature, and others define in Python."""

    def register(function):
        _signatures[function.__name__] = signature
        return override(function)

    return register


def _apply_overrides(module):
    for name, function in _overrides.items():
        if name in _signatures and not hasattr(torch.ops.trtllm, name):
            native(_signatures[name])(function)
        else:
            _implement("trtllm", name, function, "CUDA" if settings.on_gpu else "CPU")


def install():
    hooks.after_import("tensorrt_llm._torch.custom_ops.torch_custom_ops", _apply_overrides)
