"""One simulated GPU: device queries answer from the settings, and its tensors live on the CPU."""

import collections
import contextlib
import functools
import sys
import threading
import types

import torch
from torch.overrides import TorchFunctionMode

from . import hooks
from .config import settings

# Told of a GPU, these would reach for the CUDA runtime.
_LIBRARIES = {"torch", "transformers", "accelerate", "modelopt", "triton"}


def _is_gpu(device):
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.cuda or func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.to and len(args) > 1 and _is_gpu(args[1]):
            args = (args[0], "cpu", *args[2:])
        kwargs = dict(kwargs or {})
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        return func(*args, **kwargs)


def _redirect_every_thread():
    """Modes are per thread, and the host loads weights in a pool."""
    start = threading.Thread.start

    def start_redirected(thread):
        run = thread.run

        def run_redirected():
            with _OnCpu():
                run()

        thread.run = run_redirected
        start(thread)

    threading.Thread.start = start_redirected
    _OnCpu().__enter__()


def _nothing(*args, **kwargs):
    pass


class Event:
    __init__ = record = wait = synchronize = _nothing

    def query(self):
        return True


class Stream:
    cuda_stream = 0
    __init__ = wait_event = wait_stream = synchronize = _nothing

    def record_event(self, event=None):
        return event or Event()


class _Selection(contextlib.nullcontext):
    """`with torch.cuda.device(...)` and `with torch.cuda.stream(...)`."""


def _properties(device=None):
    major, minor = divmod(settings.sm, 10)
    return types.SimpleNamespace(
        name=f"Simulated SM{settings.sm}",
        major=major,
        minor=minor,
        total_memory=settings.gpu_bytes,
        multi_processor_count=128,
        is_integrated=False,
        gcnArchName="",  # Inductor reads it, to tell AMD from NVIDIA
    )


def _gpu_count():
    caller = sys._getframe(2).f_globals.get("__name__", "")
    return 0 if caller.partition(".")[0] in _LIBRARIES else 1


def _forget_cached_sm(utils):
    for name in ("get_sm_version", "is_sm_100f"):
        function = getattr(utils, name, None)
        if hasattr(function, "cache_clear"):
            setattr(utils, name, function.__wrapped__)


def _skip_driver(pynvml):
    pynvml.nvmlInit = pynvml.nvmlShutdown = _nothing


def _skip_runtime(py_executor):
    py_executor.cudart = types.SimpleNamespace(cudaSetDevice=_nothing)
    py_executor.CUASSERT = _nothing


def _compile_unless_tuned_for_a_gpu(compile, function=None, *, options=None, **kwargs):
    """The host asks that for its small drafting functions, which would take minutes on a CPU."""
    if options == {"max-autotune": True}:
        return function or (lambda decorated: decorated)
    return compile(function, options=options, **kwargs)


def install():
    # Dynamo inspects the real torch.cuda classes when it is imported.
    import torch._dynamo

    stand_ins = {
        "is_available": lambda: _gpu_count() > 0,
        "device_count": lambda: _gpu_count(),
        "current_device": lambda: 0,
        "get_device_properties": _properties,
        "get_device_name": lambda device=None: _properties().name,
        "get_device_capability": lambda device=None: divmod(settings.sm, 10),
        "mem_get_info": lambda device=None: (settings.gpu_bytes, settings.gpu_bytes),
        "is_current_stream_capturing": lambda: False,
        "current_stream": lambda device=None: Stream(),
        "default_stream": lambda device=None: Stream(),
        "Stream": Stream,
        "Event": Event,
        "device": _Selection,
        "stream": _Selection,
        "set_device": _nothing,
        "set_per_process_memory_fraction": _nothing,
        "synchronize": _nothing,
        "empty_cache": _nothing,
        "ipc_collect": _nothing,
        "reset_peak_memory_stats": _nothing,
        "memory_stats": lambda device=None: collections.defaultdict(int),
        "get_allocator_backend": lambda: "cudaMallocAsync",
    }
    for name, stand_in in stand_ins.items():
        setattr(torch.cuda, name, stand_in)
    for name in ("range_push", "range_pop"):
        setattr(torch.cuda.nvtx, name, _nothing)
    torch.compile = functools.partial(_compile_unless_tuned_for_a_gpu, torch.compile)
    _redirect_every_thread()
    hooks.after_import("tensorrt_llm._utils", _forget_cached_sm)
    hooks.after_import("tensorrt_llm._torch.pyexecutor.py_executor", _skip_runtime)
    hooks.after_import("pynvml", _skip_driver)
