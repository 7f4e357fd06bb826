"""Weight-only GEMMs on Humming's kernels: the weights stay as small as they are stored."""

from .modules import HummingExperts, HummingLinear, humming_module, load_humming
from .verification import verified

__all__ = ["HummingExperts", "HummingLinear", "humming_module", "load_humming", "verified"]
