"""What this machine has, found without importing it."""

import contextlib
import importlib.util
import os
from pathlib import Path

from .gpus import Gpu
from .source import version_in


def installed_transformers() -> str | None:
    spec = importlib.util.find_spec("transformers")
    return version_in(Path(spec.origin)) if spec and spec.origin else None


def installed_gpu() -> Gpu | None:
    """Returns the first GPU that CUDA would use."""
    import pynvml

    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    with contextlib.suppress(pynvml.NVMLError), contextlib.ExitStack() as stack:
        pynvml.nvmlInit()
        stack.callback(pynvml.nvmlShutdown)
        for index in range(pynvml.nvmlDeviceGetCount()):
            device = pynvml.nvmlDeviceGetHandleByIndex(index)
            if visible == str(index) or (visible and pynvml.nvmlDeviceGetUUID(device).startswith(visible)):
                major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(device)
                try:
                    memory = pynvml.nvmlDeviceGetMemoryInfo(device).total
                except pynvml.NVMLError_NotSupported:  # DGX Spark's GPU shares the system's memory.
                    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
                return Gpu(pynvml.nvmlDeviceGetName(device), 10 * major + minor, memory)
    return None
