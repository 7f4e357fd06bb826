"""The two ways in which the engines on TensorRT-LLM differ, for the code that they share."""

from ...hosts.options.values import Backend
from ...planning.target import Target


def runs_own_model(target: Target) -> bool:
    """Whether the PyTorch backend runs the host's own Qwen3.5, and not ours."""
    return target.backend is Backend.PYTORCH and target.host.native


def can_chunk(target: Target) -> bool:
    """Whether the recurrent state is known to last from one chunk of a prompt to the next."""
    return not runs_own_model(target) or bool(target.host.chunked_state)


def can_reuse(target: Target) -> bool:
    """Whether the model keeps snapshots of the recurrent state, from which a later prompt can start."""
    if runs_own_model(target):
        return can_chunk(target) and target.host.state_snapshots
    return target.backend is Backend.PYTORCH and target.host.block_publishing
