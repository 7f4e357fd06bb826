"""What the user asks of `check`, `serve` and `recipe`."""

import os
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any

from ..hosts.options.file import OptionsFile, read_options
from ..hosts.options.values import Key


@dataclass(frozen=True)
class Parsers:
    reasoning: str | None = None
    tool: str | None = None

    def flags(self) -> list[str]:
        given = {"--reasoning_parser": self.reasoning, "--tool_parser": self.tool}
        return [word for flag, name in given.items() if name for word in (flag, name)]


@dataclass(frozen=True)
class ServingRequest:
    """What the user gave. A field that is None stands for whatever is installed."""

    source: str | os.PathLike[str]
    backend: str | None = None
    gpu: str | None = None
    trtllm: str | None = None
    file: OptionsFile = field(default_factory=OptionsFile)
    flags: dict[Key, Any] = field(default_factory=dict)
    """Values from the command line, under the keys that the file would use."""
    parsers: Parsers = field(default_factory=Parsers)
    chat_template: str | None = None
    assumes_host: bool = True
    """Whether to plan for TensorRT-LLM even where it is not installed."""

    @classmethod
    def from_flags(cls, source: str, backend: str | None, flags: dict[Key, Any]) -> "ServingRequest":
        parsers = Parsers(flags.get(("reasoning_parser",)), flags.get(("tool_parser",)))
        template = flags.get(("chat_template",))
        return cls(source, backend, flags=flags, parsers=parsers, chat_template=template, assumes_host=False)

    def get(self, name: str) -> Any:
        return self.flags.get((name,)) or self.file.get(name)

    def with_file(self) -> "ServingRequest":
        """Reads the options file that the flags name."""
        config = self.flags.get(("config",))
        return replace(self, file=read_options(Path(config))) if config else self


class Goal(Enum):
    LATENCY = "latency"
    THROUGHPUT = "throughput"


@dataclass(frozen=True)
class RecipeRequest:
    """What the user asks of `recipe`. The search chooses each field that is None."""

    goal: Goal | None = None
    gpus: int | None = None
    context: int | None = None
    mtp: int = 0
    eagle3: str | None = None
