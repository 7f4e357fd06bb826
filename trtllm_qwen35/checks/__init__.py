"""Whether a plan can work. A check is a function from a plan to findings, and each engine lists its own."""

from ..findings import Finding
from ..planning.plan import Check, Plan
from . import requests, weights

_FOR_EVERY_ENGINE = (
    Check(weights.stored),
    Check(weights.awq),
    Check(requests.generation_config, at_load=False),
)


def check_plan(plan: Plan, *, before_start: bool = False) -> list[Finding]:
    """Runs the checks of a load. `before_start` adds the rest."""
    known = plan.target.host.release is not None
    checks = (*_FOR_EVERY_ENGINE, *plan.engine.checks)
    wanted = (c for c in checks if (c.at_load or before_start) and (known or not c.needs_release))
    return [finding for check in wanted for finding in check.run(plan)]
