"""Whether requests will be answered as they ask."""

from collections.abc import Iterator

from ..changes import NO_SPECULATION
from ..checkpoint.generation_config import read_generation_config
from ..findings import Finding, Qwen35Error, warning
from ..planning.native_requests import ignored_fields
from ..planning.plan import Plan


def generation_config(plan: Plan) -> Iterator[Finding]:
    try:
        read_generation_config(plan.checkpoint.folder)
    except Qwen35Error as refused:
        yield from refused.findings


def native_fields(plan: Plan) -> Iterator[Finding]:
    if ignored := list(ignored_fields(plan.target)):
        message = f"with speculation, this host's server ignores {' and '.join(ignored)}"
        yield warning("fields-ignored", message, NO_SPECULATION)
