"""What the user asks of a recipe. What is None, the search chooses."""

from dataclasses import dataclass
from enum import Enum


class Goal(Enum):
    LATENCY = "latency"
    THROUGHPUT = "throughput"


@dataclass(frozen=True)
class Wishes:
    goal: Goal | None = None
    gpus: int | None = None
    context: int | None = None
    mtp: int = 0
    eagle3: str | None = None
