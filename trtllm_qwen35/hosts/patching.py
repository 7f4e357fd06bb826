"""Changing another package in place, for good or for a while."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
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
