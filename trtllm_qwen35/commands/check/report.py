"""What `check` returns."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

from ...findings import Finding, Severity, printable

_ORDER = list(Severity)


@dataclass(frozen=True)
class CheckReport:
    """`ok`, `findings` and `figures`, which holds the other keys of `check --json`, are public."""

    findings: tuple[Finding, ...]
    summary: tuple[tuple[str, str], ...] = ()
    figures: dict[str, Any] = field(default_factory=dict)
    strict: bool = False

    def __post_init__(self) -> None:
        gravest_first = sorted(dict.fromkeys(self.findings), key=lambda one: _ORDER.index(one.severity))
        object.__setattr__(self, "findings", tuple(gravest_first))

    def _count(self, severity: Severity) -> int:
        return sum(finding.severity is severity for finding in self.findings)

    @property
    def ok(self) -> bool:
        return not self._count(Severity.ERROR) and not (self.strict and self._count(Severity.WARNING))

    def __str__(self) -> str:
        width = max((len(name) for name, _ in self.summary), default=0) + 2
        facts = (
            f"{name:<{width}}{textwrap.indent(text, ' ' * width).lstrip()}" for name, text in self.summary
        )
        counts = ", ".join(f"{s.value}s: {self._count(s)}" for s in (Severity.ERROR, Severity.WARNING))
        parts = printable("\n".join(facts)), "\n".join(map(str, self.findings))
        return "\n\n".join([*filter(None, parts), f"check {'passed' if self.ok else 'FAILED'} ({counts})"])
