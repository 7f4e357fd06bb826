"""What every stand-in for a kernel shares: its limits, and its invisibility to dispatch modes."""

import contextlib
import functools

import torch
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode

from .config import settings

FP8 = torch.float8_e4m3fn
# Where a real kernel takes 16-bit floats only, float32 is waived in: exact comparisons need it.
FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class KernelLimitError(RuntimeError):
    """The real kernel would refuse these arguments, or misread them."""


def require(condition, message):
    if not condition:
        raise KernelLimitError(message)


def require_dtype(name, tensor, *dtypes):
    require(tensor.dtype in dtypes, f"{name} must be one of {dtypes}, not {tensor.dtype}")


def require_input(name, tensor, *dtypes):
    require_dtype(name, tensor, *dtypes)
    require(tensor.is_contiguous(), f"{name} must be contiguous")


def require_multiple(multiple, **sizes):
    for name, size in sizes.items():
        require(size % multiple == 0, f"{name} must be a multiple of {multiple}, not {size}")


def require_sm(supported):
    require(supported, f"there is no kernel for SM{settings.sm}")


def on_the_device():
    """Where new tensors go."""
    return torch.device("cuda") if settings.on_gpu else contextlib.nullcontext()


def fused(function):
    """On a GPU, a few kernels in place of one for each operator, as the real code has."""
    return torch.compile(function, dynamic=True) if settings.on_gpu else function


def launch(name):
    """Marks one kernel. A dispatch mode sees nothing inside it, and a CUDA graph holds it whole."""

    def decorate(function):
        @functools.wraps(function)
        def kernel(*args, **kwargs):
            capture = _get_current_dispatch_mode()
            try:
                with _disable_current_modes(), on_the_device():
                    result = function(*args, **kwargs)
                    if hasattr(capture, "note_kernel"):
                        capture.note_kernel(kernel, args, kwargs, result)
                    return result
            except KernelLimitError as error:
                error.args = (f"{name}: {error}",)
                raise

        return kernel

    return decorate
