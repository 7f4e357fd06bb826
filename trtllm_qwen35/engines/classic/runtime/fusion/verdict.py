"""Whether a fused path is right, and no slower than the unfused one."""

from collections.abc import Iterable

import torch
import triton.testing
from torch import Tensor

from .....checkpoint.files import first_line
from .trials import Path, Trial

# The unfused path rounds to 16 bits between its kernels, which accounts for about a quarter of this.
ERROR_LIMIT = 0.025
"""The limit on any row's error norm, relative to the larger of that row's norm and the mean row's."""
SLOWER = 1.05
_TIMING_MILLISECONDS = 5


def seconds(path: Path) -> float:
    """Times a path as a decode step runs it: in a CUDA graph, where Python costs nothing."""
    milliseconds = triton.testing.do_bench_cudagraph(path, rep=_TIMING_MILLISECONDS, return_mode="median")
    return float(milliseconds) / 1000


def _difference(fused: Tensor, unfused: Tensor) -> str:
    if not unfused.is_floating_point():
        return "" if torch.equal(fused, unfused) else "chooses other tokens than the unfused path"
    rows = unfused.float().flatten(1)
    sizes = rows.norm(dim=1)
    errors = (fused.float().flatten(1) - rows).norm(dim=1)
    error = float((errors / sizes.maximum(sizes.mean()).clamp_min(1e-20)).max())
    return "" if error <= ERROR_LIMIT else f"differs from the unfused path by {error:.0%}"


@torch.inference_mode()
def fault_of(lazy_trials: Iterable[Trial]) -> str:
    """Returns what is wrong with a fused path, or an empty string if nothing is.

    The times are summed over the trials, which have different batch sizes.
    `lazy_trials` must be lazy, so that a failure to make one is caught here.
    """
    fused_seconds = unfused_seconds = 0.0
    try:
        for fused, unfused in lazy_trials:
            if fault := next(filter(None, map(_difference, fused(), unfused())), ""):
                return fault
            fused_seconds += seconds(fused)
            unfused_seconds += seconds(unfused)
    except Exception as cause:  # Triton's compiler, a launch and a changed host have no error in common.
        return f"can't be compiled or run: {type(cause).__name__}: {first_line(cause)}"
    if fused_seconds > SLOWER * unfused_seconds:
        return f"takes {fused_seconds / unfused_seconds:.2f} times as long as the unfused path"
    return ""
