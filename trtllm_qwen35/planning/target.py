"""Where and how a checkpoint is to run."""

import os
import re
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ..checkpoint.config import TextConfig
from ..findings import refusal
from ..hosts.capabilities import UNKNOWN_HOST, HostCapabilities
from ..hosts.gpus import Gpu
from ..hosts.options.values import DTYPE_BYTES, Backend, Options


@dataclass(frozen=True)
class Switches:
    """The environment variables, which reach the host's workers where arguments don't."""

    w4a4: bool = False
    force: bool = False
    vision: bool = False
    humming: bool = True
    fused: bool = True
    snapshot_gib: float | None = None
    """The memory for prefix reuse's snapshots, on all ranks together."""

    @classmethod
    def from_environment(cls) -> "Switches":
        values: dict[str, Any] = {}
        for switch in fields(cls):
            if text := os.environ.get(variable := _variable(switch.name), "").strip().lower():
                values[switch.name] = (_is_on if switch.type is bool else _gibibytes)(variable, text)
        return cls(**values)

    def assignments(self) -> list[str]:
        """Returns the variable assignments that give a command these switches."""
        changed = [switch.name for switch in fields(self) if getattr(self, switch.name) != switch.default]
        return [f"{_variable(name)}={getattr(self, name):g}" for name in changed]


def _variable(switch: str) -> str:
    return f"TRTLLM_QWEN35_{switch.upper()}"


def _gibibytes(variable: str, value: str) -> float:
    if not re.fullmatch(r"\d{1,4}(\.\d+)?", value):
        message = f"{variable} is {value!r}"
        raise refusal("option-invalid", message, f"set {variable} to a number of GiB, such as 8")
    return float(value)


def _is_on(variable: str, value: str) -> bool:
    if value in ("0", "false", "no", "off"):
        return False
    if value in ("1", "true", "yes", "on"):
        return True
    raise refusal("option-invalid", f"{variable} is {value!r}", f"set {variable} to 1 or 0")


@dataclass(frozen=True)
class Target:
    backend: Backend
    gpu: Gpu | None = None
    """On a host, None plans as if every kernel were there. For the embedded engine it is the CPU."""
    options: Options = field(default_factory=Options)
    switches: Switches = field(default_factory=Switches.from_environment)
    host: HostCapabilities = UNKNOWN_HOST
    rejected: frozenset[str] = frozenset()
    """The modules whose Humming kernel failed its check on this GPU."""

    def dtype(self, config: TextConfig) -> str:
        return model_dtype(config, self.options.dtype)

    def with_options(self, **changes: Any) -> "Target":
        return replace(self, options=replace(self.options, **changes))


def model_dtype(config: TextConfig, requested: str) -> str:
    """Returns the model's dtype. The host's kernels are 16-bit, so float32 weights run in BF16 by default."""
    if requested == "auto":
        return "float16" if config.dtype == "float16" else "bfloat16"
    if requested not in DTYPE_BYTES:
        raise refusal("option-invalid", f"dtype is {requested!r}", "dtype: bfloat16")
    return requested
