"""Transformers 5.5 makes a dataclass of every config class. A dataclass may have no mutable default."""

import re
from collections.abc import Callable
from typing import Any

from ..patching import wrap
from ..source import HOST, host_source

_MUTABLE_DEFAULT = re.compile(
    r"^class \w+\(Pre[Tt]rainedConfig\):\n(?:(?:\s.*)?\n)*?    \w+: .* = [{\[]", re.M
)


def refused() -> bool:
    if not _MUTABLE_DEFAULT.search(host_source("_torch/auto_deploy/models/custom/*.py")):
        return False
    from transformers import PretrainedConfig

    try:
        type("Trial", (PretrainedConfig,), {"__annotations__": {"table": dict}, "table": {}})
    except ValueError:
        return True
    return False


def _keep_as_class_attributes(original: Callable[..., Any], cls: type, *args: Any, **kwargs: Any) -> Any:
    if cls.__module__.startswith(HOST + "."):
        annotations = cls.__annotations__
        for name in [name for name in annotations if isinstance(vars(cls).get(name), dict | list | set)]:
            del annotations[name]  # Only an annotated attribute becomes a field.
    return original(cls, *args, **kwargs)


def admit() -> str:
    from transformers import PretrainedConfig

    wrap(PretrainedConfig, "__init_subclass__", _keep_as_class_attributes)
    return "in the host's classes they stay class attributes"
