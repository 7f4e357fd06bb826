"""Serve Qwen3.5 checkpoints on NVIDIA TensorRT-LLM.

The start-up hook imports this package in every Python process, so it imports nothing itself:
each public name is loaded when it is first used.
"""

__version__ = "0.2.0"

TYPE_CHECKING = False  # importing `typing` alone would cost more than the hook's whole budget
if TYPE_CHECKING:
    from . import weights as weights
    from .activation import register as register
    from .checkpoint import open_checkpoint as open_checkpoint
    from .commands.check.check import check as check
    from .commands.smoke.smoke import smoke as smoke
    from .engines.embedded.runtime.model import load_model as load_model
    from .findings import Qwen35Error as Qwen35Error

_HOMES = {
    "Qwen35Error": ".findings",
    "check": ".commands.check.check",
    "load_model": ".engines.embedded.runtime.model",
    "open_checkpoint": ".checkpoint",
    "register": ".activation",
    "smoke": ".commands.smoke.smoke",
}
__all__ = ["Qwen35Error", "check", "load_model", "open_checkpoint", "register", "smoke", "weights"]


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name == "weights":
        return import_module(".weights", __name__)
    if name in _HOMES:
        return getattr(import_module(_HOMES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
