"""Whether our own engines take images."""

from ..checkpoint import Checkpoint
from ..hosts.options.values import Backend
from .target import Target


def why_no_images(checkpoint: Checkpoint, target: Target) -> str | None:
    if not checkpoint.has_vision:
        return "this checkpoint is text-only: it has no vision tower"
    if target.backend is Backend.AUTODEPLOY:
        return "AutoDeploy serves text only; use --backend pytorch with TRTLLM_QWEN35_VISION=1"
    if not target.switches.vision:
        return "vision is off; start the server with TRTLLM_QWEN35_VISION=1"
    return None
