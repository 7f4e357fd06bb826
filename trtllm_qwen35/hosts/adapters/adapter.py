"""What an adapter is: one thing that the host expects of Transformers, and what we do if it is gone."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum


class State(str, Enum):
    NOT_NEEDED = "not needed"
    ADAPTED = "adapted"
    CANNOT_ADAPT = "can't adapt"


class Moment(Enum):
    BEFORE_HOST = "before the host's import"
    BEFORE_AUTODEPLOY = "before AutoDeploy's import"
    AFTER_AUTODEPLOY = "after AutoDeploy's import"


@dataclass(frozen=True)
class Adapter:
    name: str
    expects: str
    moment: Moment
    probe: Callable[[], bool]
    """Whether this host would fail beside this Transformers. It leaves both as they were."""
    adapt: Callable[[], str]
    """Returns what it did, or raises."""


@dataclass(frozen=True)
class Row:
    name: str
    state: State
    detail: str
    expects: str
