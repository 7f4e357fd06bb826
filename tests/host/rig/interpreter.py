"""Run the host's real Triton kernels in Triton's interpreter."""

import contextlib

import torch

from . import hooks


def run(kernel, grid, arguments):
    """The interpreter is wrong in BF16, so it works on float32 copies of whole storages, strides kept."""
    copies = {}

    def widen(value):
        if not isinstance(value, torch.Tensor) or value.dtype != torch.bfloat16:
            return value
        storage = value.untyped_storage()
        if storage.data_ptr() not in copies:
            whole = value.detach().as_strided((storage.nbytes() // 2,), (1,), 0)
            copies[storage.data_ptr()] = whole, whole.float()
        return copies[storage.data_ptr()][1].as_strided(value.shape, value.stride(), value.storage_offset())

    kernel[grid](**{name: widen(value) for name, value in arguments.items()})
    for whole, copy in copies.values():
        whole.copy_(copy)


def _drop_device_context(utils):
    utils.custom_device_ctx = lambda index: contextlib.nullcontext()


def _bind_exp_late(op):
    """The interpreter swaps the functions of `tl` at launch, which an alias made at import would miss."""
    op.exp = lambda x: op.tl.exp(x)


def _allow_scalar_loop_bounds(interpreter):
    """The interpreter keeps a scalar as a 1-D array, which NumPy 2.4 won't turn into an int."""
    patch = interpreter._patch_lang_tensor

    def patch_index(tensor, *args):
        patch(tensor, *args)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = patch_index


def round_to_bfloat16(interpreter):
    """The interpreter cuts the low bits off, where a GPU rounds to the nearest."""
    convert = interpreter._convert_float

    def rounded(data, source, target, mode):
        if (source.name, target.name) != ("fp32", "bf16"):
            return convert(data, source, target, mode)
        return torch.tensor(data).bfloat16().view(torch.uint16).numpy()

    interpreter._convert_float = rounded


def install():
    hooks.after_import("triton.runtime.interpreter", round_to_bfloat16)
    hooks.after_import("triton.runtime.interpreter", _allow_scalar_loop_bounds)
    hooks.after_import("tensorrt_llm._torch.modules.fla.utils", _drop_device_context)
    hooks.after_import("tensorrt_llm._torch.modules.fla.op", _bind_exp_late)
