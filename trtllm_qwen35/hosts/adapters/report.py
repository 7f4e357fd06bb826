"""What `check` says of the adapters. Importing this loads neither torch nor the host."""

import importlib
import sys

from ...checkpoint.files import first_line
from ..source import AUTODEPLOY, HOST, has_autodeploy, host_folder
from . import table as adapters
from .adapter import Adapter, Moment, Row, State


def _import_autodeploy() -> str:
    """Imports AutoDeploy. Returns why that failed, or an empty string."""
    try:
        importlib.import_module(AUTODEPLOY)
    except Exception as error:
        return f"AutoDeploy can't be imported: {type(error).__name__}: {first_line(error)}"
    return ""


def _not_run(adapter: Adapter, failure: str) -> tuple[State, str]:
    if host_folder() is None:
        return State.NOT_NEEDED, "TensorRT-LLM is not installed"
    if adapter.moment is not Moment.BEFORE_HOST and not has_autodeploy():
        return State.NOT_NEEDED, "this TensorRT-LLM has no AutoDeploy"
    if HOST not in sys.modules:
        return State.CANNOT_ADAPT, "TensorRT-LLM was not imported"
    return State.CANNOT_ADAPT, failure or "the extension is off, or its start-up hook did not run"


def describe() -> list[Row]:
    """Each adapter's state in this process. If the host has been imported, this imports AutoDeploy too."""
    failure = _import_autodeploy() if HOST in sys.modules and has_autodeploy() else ""
    return [
        adapters.outcomes.get(adapter.name) or Row(adapter.name, *_not_run(adapter, failure), adapter.expects)
        for adapter in adapters.ADAPTERS
    ]
