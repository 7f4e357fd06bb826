"""Applies the rows of the patch table. The adapters of Transformers use the three plain functions too."""

import contextlib
import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ..findings import Qwen35Error, refusal
from .capabilities import ASSUMED_RELEASE, probe_host
from .patch_table import BY_NAME, Patch
from .releases import Release
from .source import HOST, missing_symbols

Wrapper = Callable[..., Any]
_ENGINES = "trtllm_qwen35.engines"
HOST_FIX = "use TensorRT-LLM 1.2.1, or 1.3.0rc9 or later"


def wrap(owner: Any, name: str, wrapper: Wrapper) -> None:
    """Make `owner.name(...)` call `wrapper(original, ...)`, with `self` or `cls` among the arguments."""
    attribute = inspect.getattr_static(owner, name)
    decorator = type(attribute) if isinstance(attribute, classmethod | staticmethod) else None
    original = attribute.__func__ if decorator else attribute

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, decorator(wrapped) if decorator else wrapped)


@contextlib.contextmanager
def restoring(owners: Iterable[Any]) -> Iterator[None]:
    """Give classes or modules back exactly the attributes of their own that they have now."""
    before = [(owner, dict(vars(owner))) for owner in owners]
    try:
        yield
    finally:
        for owner, attributes in before:
            for name in vars(owner).keys() - attributes.keys():
                delattr(owner, name)
            for name, value in attributes.items():
                if name not in vars(owner) or vars(owner)[name] is not value:
                    setattr(owner, name, value)


@contextlib.contextmanager
def replaced(changes: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Set each `(owner, name, value)`, and undo that at the end, or when one of them fails."""
    with contextlib.ExitStack() as stack:
        for owner, name, value in changes:
            stack.enter_context(restoring([owner]))
            setattr(owner, name, value)
        yield


def _is_needed(patch: Patch) -> bool:
    return Release.parse(patch.since) <= (probe_host().release or ASSUMED_RELEASE)


def missing(patches: Iterable[Patch]) -> list[str]:
    """Returns the symbols that this release of the host should have, and lacks."""
    return [name for patch in patches for name in missing_symbols([patch.symbol]) if _is_needed(patch)]


def _unsupported(patch: Patch) -> Qwen35Error:
    message = f"this TensorRT-LLM lacks {patch.name}, which we must change: {patch.reason}"
    return refusal("host-unsupported", message, HOST_FIX)


def _place(patch: Patch) -> tuple[Any, str]:
    if missing_symbols([patch.symbol]):
        raise _unsupported(patch)
    module, (owner, _, name) = patch.symbol.partition(":")[0], patch.name.rpartition(".")
    return pkgutil.resolve_name(f"{HOST}.{module}:{owner}"), name


def apply_at_import(patches: Iterable[Patch]) -> None:
    """Finds every symbol and wrapper first, so that a failure leaves the host as it was."""
    wanted = [p for p in patches if p.wrapper and (not missing_symbols([p.symbol]) or _is_needed(p))]
    for place, wrapper in [(_place(p), pkgutil.resolve_name(f"{_ENGINES}.{p.wrapper}")) for p in wanted]:
        wrap(*place, wrapper)


def wrap_in_process(name: str, wrapper: Wrapper) -> None:
    wrap(*_place(BY_NAME[name]), wrapper)


@contextlib.contextmanager
def wrapping(wrappers: Mapping[str, Wrapper]) -> Iterator[None]:
    places = [_place(BY_NAME[name]) for name in wrappers]
    with restoring(owner for owner, _ in places):
        for place, wrapper in zip(places, wrappers.values(), strict=True):
            wrap(*place, wrapper)
        yield


def replacing(**values: Any) -> contextlib.AbstractContextManager[None]:
    return replaced([(*_place(BY_NAME[name]), value) for name, value in values.items()])


def wrap_instance(instance: Any, name: str, wrapper: Wrapper) -> None:
    """`wrapper` gets the class's own method, bound. So a second call replaces the first one's wrapper."""
    method = name.rpartition(".")[2]
    if hasattr(type(instance), method):
        original = getattr(type(instance), method).__get__(instance)
        setattr(instance, method, functools.partial(wrapper, original))
    elif _is_needed(BY_NAME[name]):
        raise _unsupported(BY_NAME[name])
