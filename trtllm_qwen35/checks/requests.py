"""Whether requests will be answered as they ask."""

from collections.abc import Iterator

from ..checkpoint.generation_config import read_generation_config
from ..findings import Finding, Qwen35Error
from ..planning.plan import Plan


def generation_config(plan: Plan) -> Iterator[Finding]:
    try:
        read_generation_config(plan.checkpoint.folder)
    except Qwen35Error as refused:
        yield from refused.findings
