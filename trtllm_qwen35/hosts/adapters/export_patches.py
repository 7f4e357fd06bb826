"""Replaces AutoDeploy's export patches. It applies all to every model, so one fault stops them all."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from ..patching import replaced, restoring
from ..source import AUTODEPLOY
from .adapter import Adapter, Moment
from .symbols import too_new

BAMBA = "transformers.models.bamba.modeling_bamba"
QWEN3_NEXT = "transformers.models.qwen3_next.modeling_qwen3_next"
Change = tuple[Any, str, Any]


def _no_mask(*args: Any, **kwargs: Any) -> None:
    """AutoDeploy's attention is causal by itself, and making a mask reads tensors' values."""


def _no_autocast(*args: Any, **kwargs: Any) -> contextlib.nullcontext[None]:
    """Transformers 5 asks whether autocast is on, which raises for the meta device."""
    return contextlib.nullcontext()


def _bamba_mixer(original: Callable[..., Any], exportable: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the host's `exportable` with the signature of the installed Transformers' `original`."""
    signature = inspect.signature(original)

    @functools.wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        mixer, states, *_ = given.values()
        cache = given.get("cache_params", given.get("cache"))
        if cache is not None and not hasattr(cache, "ssm_states"):
            raise too_new("Bamba can be exported only with use_cache=False")
        try:
            return exportable(mixer, states, cache_params=cache, attention_mask=given.get("attention_mask"))
        except AttributeError as error:
            raise too_new(f"Bamba has changed ({error}), and can't be exported") from error

    return forward


def bamba_changes(modeling: Any, exportable: Callable[..., Any]) -> Iterator[Change]:
    mixer, model = modeling.BambaMixer, modeling.BambaModel
    method = "torch_forward" if hasattr(mixer, "torch_forward") else "forward"
    yield mixer, method, _bamba_mixer(getattr(mixer, method), exportable)
    for owner, name, value in (
        (model, "_update_mamba_mask", _no_mask),
        (model, "_update_causal_mask", _no_mask),
        (modeling, "create_causal_mask", _no_mask),
        (modeling, "create_recurrent_attention_mask", _no_mask),
        (modeling, "maybe_autocast", _no_autocast),
    ):
        if hasattr(owner, name):
            yield owner, name, value
    # The model would take an empty cache for no cache.
    if hasattr(modeling, "HybridMambaAttentionDynamicCache"):
        yield modeling.HybridMambaAttentionDynamicCache, "__bool__", lambda cache: True


def bamba(modeling: Any) -> Iterator[Change]:
    hosts = importlib.import_module(f"{AUTODEPLOY}.models.patches.bamba")
    return bamba_changes(modeling, hosts._bamba_mixer_torch_forward)


def qwen3_next(modeling: Any) -> Iterator[Change]:
    """The host's other patch for this model needs the list of experts that Transformers 5 dropped."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise too_new("Qwen3-Next can't be exported")

    yield modeling.Qwen3NextModel, "forward", refuse


def _interface() -> Any:
    return importlib.import_module(f"{AUTODEPLOY}.export.interface")


def export_patch(
    key: str, expects: str, module: str, changes: Callable[[Any], Iterator[Change]], outcome: str
) -> Adapter:
    """Returns the adapter for the host's export patch `key`, which changes the classes in `module`."""

    def probe() -> bool:
        interface = _interface()
        if not interface.ExportPatchRegistry.has(key):
            return False
        members = vars(importlib.import_module(module)).values()
        classes = [value for value in members if isinstance(value, type) and value.__module__ == module]
        try:
            with restoring(classes), interface.ExportPatchRegistry.create_patch(key, {}):
                return False
        except interface.ExportPatchError:
            return True

    def adapt() -> str:
        interface, modeling = _interface(), importlib.import_module(module)

        def context(patch: Any) -> Any:
            return replaced(changes(modeling))

        # Try it once, so that a fault of ours shows in the report and not in every export.
        with context(None):
            pass
        patch = type(f"Probing_{key}", (interface.ContextManagerPatch,), {"init_context_manager": context})
        interface.ExportPatchRegistry.register(key)(patch)
        return outcome

    return Adapter(f"{key} export patch", expects, Moment.AFTER_AUTODEPLOY, probe, adapt)
