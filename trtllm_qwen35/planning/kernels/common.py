"""What keeps a unit from the host's kernels and from Humming's alike."""

from ...checkpoint import Checkpoint
from ...formats import INT4, INT8, integers
from ..kernel import Obstacle, Reason
from ..units import Kind, Unit

MIXED_FORMATS = Obstacle(
    Reason.UNSUPPORTED, "these are fused, and their parts are stored in different formats"
)
ROUTER = Obstacle(Reason.UNSUPPORTED, "routers, gates and MTP's fc run only unquantized")


def _mixes_divisors(checkpoint: Checkpoint, unit: Unit) -> bool:
    """A plan combines the scales of fused parts, and those of an MLP, as they are stored."""
    parts = unit.distinct_parts
    if unit.name.endswith("down_proj"):
        tensors = checkpoint.mtp_tensors if unit.name.startswith("mtp.") else checkpoint.tensors
        parts += (tensors.linears[unit.name.replace("down_proj", "up_proj")],)
    return len({part.divides for part in parts if part.tensor_scale}) > 1


def common_obstacle(checkpoint: Checkpoint, unit: Unit) -> Obstacle | None:
    if unit.kind is Kind.REPLICATED:
        return ROUTER
    if len({part.format for part in unit.unlike_parts}) > 1 or _mixes_divisors(checkpoint, unit):
        return MIXED_FORMATS
    if any(part.pre_quant_scale for part in unit.unlike_parts):
        return Obstacle(Reason.UNSUPPORTED, "AWQ's activation smoothing is folded into the weights")
    ordered = unit.stored in (INT4, INT8) and not checkpoint.headers_only
    if ordered and any(map(integers.is_reordered, unit.distinct_parts)):
        return Obstacle(Reason.UNSUPPORTED, f"no kernel takes {unit.stored.name} with an activation order")
    return None
