"""Whether requests can be served: their sampling defaults, and their images."""

from collections.abc import Iterator

from ..checkpoint.generation_config import read_generation_config
from ..findings import Finding, Qwen35Error, note, warning
from ..formats import PLAIN
from ..planning.plan import Plan


def vision(plan: Plan) -> Iterator[Finding]:
    if not plan.target.switches.vision:
        return
    if reason := plan.why_no_images:
        message = f"TRTLLM_QWEN35_VISION has no effect, and images will be refused: {reason}"
        yield warning("vision-unavailable", message, "leave TRTLLM_QWEN35_VISION unset")
        return
    assert plan.checkpoint.vision is not None
    try:
        weights = plan.checkpoint.vision.weights
    except Qwen35Error as refused:
        yield from refused.findings
        return
    if any(linear.format is not PLAIN for linear in weights.linears.values()):
        yield note("vision-dequantized", f"the vision tower is stored quantized, and runs in {plan.dtype}")


def generation_config(plan: Plan) -> Iterator[Finding]:
    try:
        read_generation_config(plan.checkpoint.folder)
    except Qwen35Error as refused:
        yield from refused.findings
