"""What keeps a module from the host's kernels and from Humming's alike."""

from ..checkpoint import Checkpoint
from ..formats import INT4, INT8, integers
from .choice import Obstacle, Reason
from .modules import ModuleSpec, ParallelStyle

MIXED_FORMATS = Obstacle(
    Reason.UNSUPPORTED, "these are fused, and their parts are stored in different formats"
)
ROUTER = Obstacle(Reason.UNSUPPORTED, "routers, gates and MTP's fc run only unquantized")


def _mixes_divisors(checkpoint: Checkpoint, module: ModuleSpec) -> bool:
    """Whether some tensor scales divide and others multiply, among scales that a plan combines as stored.

    A plan combines the scales of fused parts, and those of an MLP.
    """
    parts = module.distinct_parts
    if module.name.endswith("down_proj"):
        tensors = checkpoint.mtp_tensors if module.name.startswith("mtp.") else checkpoint.tensors
        parts += (tensors.linears[module.name.replace("down_proj", "up_proj")],)
    return len({part.divides for part in parts if part.tensor_scale}) > 1


def common_obstacle(checkpoint: Checkpoint, module: ModuleSpec) -> Obstacle | None:
    if module.style is ParallelStyle.REPLICATED:
        return ROUTER
    if len({part.format for part in module.unlike_parts}) > 1 or _mixes_divisors(checkpoint, module):
        return MIXED_FORMATS
    if any(part.pre_quant_scale for part in module.unlike_parts):
        return Obstacle(Reason.UNSUPPORTED, "AWQ's activation smoothing is folded into the weights")
    ordered = module.stored in (INT4, INT8) and not checkpoint.headers_only
    if ordered and any(map(integers.is_reordered, module.distinct_parts)):
        return Obstacle(Reason.UNSUPPORTED, f"no kernel takes {module.stored.name} with an activation order")
    return None
