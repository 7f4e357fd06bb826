"""Our own Triton kernels: each is one launch, of its plain form or of the real kernel in the interpreter."""

import collections
import functools
import math

from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from . import hooks
from .config import settings
from .kernel import launch

_KERNELS = {
    "delta_rule": ("convolve", "delta_rule", "commit"),
    "attention": ("prepare_attention", "gate_attention"),
    "experts": ("route", "swiglu", "combine"),
    "sampling": ("adjust", "choose", "accept"),
}
_ALLOCATIONS = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view", "lift_fresh")


def plain_adjust(logits, tables, slots, drafts, masks):
    from trtllm_qwen35.sampling import sampler

    logits = sampler.adjusted(logits[..., : tables.bias.shape[1]].float(), tables, slots, drafts)
    logits = logits if masks is None else sampler.apply_masks(logits, masks)
    padded = functional.pad(logits, (0, -logits.shape[2] % 4096), value=-math.inf)
    return padded, padded.unflatten(2, (-1, 128)).amax(3)


def plain_choose(adjusted, maxima, tables, slots):
    from trtllm_qwen35.sampling import sampler

    adjusted = adjusted[..., : tables.bias.shape[1]]
    draws = tables.settings[slots, 0].any()
    return (sampler.drawn(adjusted, tables, slots, adjusted.shape[2]) if draws else adjusted.argmax(2)).int()


def plain_accept(tokens, tables, slots, drafts):
    from trtllm_qwen35.sampling import sampler

    return sampler.accepted(tokens, tables, slots, drafts, counts_tokens=True)


def _as_launch(real, plain):
    @launch(real.__name__)
    @functools.wraps(real)
    def kernel(*args):
        return (real if settings.interpret_fused else plain)(*args)

    return kernel


def _replace(names, module):
    for name in names:
        plain = getattr(module, f"plain_{name}", None) or globals()[f"plain_{name}"]
        setattr(module, name, _as_launch(getattr(module, name), plain))


class Launches(TorchDispatchMode):
    """Counts kernels, and torch operators that are neither views nor allocations."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def note_kernel(self, function, *_):
        self.counts[function.__name__] += 1

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        first = result[0] if isinstance(result, list | tuple) and result else result
        is_view = func.is_view and first.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr()
        if not is_view and name not in _ALLOCATIONS:
            self.counts[name] += 1
        return result


def _time_by_launches(verdict):
    """A CPU's clock says nothing of a GPU's."""

    def launches(path):
        with Launches() as counter:
            path()
        return counter.counts.total()

    verdict.seconds = launches


def install():
    for module, names in _KERNELS.items():
        hooks.after_import(f"trtllm_qwen35.layers.fused.{module}", functools.partial(_replace, names))
    hooks.after_import("trtllm_qwen35.engines.classic.runtime.fusion.verdict", _time_by_launches)
