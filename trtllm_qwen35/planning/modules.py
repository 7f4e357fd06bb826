"""Groups a checkpoint's linears into the modules that an engine runs."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum

from ..checkpoint import Checkpoint
from ..checkpoint.inventory import Inventory
from ..checkpoint.layout import LM_HEAD
from ..formats import PLAIN, Format, Linear, UniformExperts
from ..hosts.options.values import Options
from .choice import KernelChoice, Obstacle, Provider


class ParallelStyle(Enum):
    COLUMN = "rows are divided among ranks"
    ROW = "columns are divided among ranks"
    REPLICATED = "every rank has all of it"
    QKV = "q, k and v, one after the other"
    GATE_UP = "gate, then up"
    IN_PROJ_QKVZ = "in_proj_qkv and in_proj_z, interleaved by key head"
    IN_PROJ_BA = "in_proj_b and in_proj_a, interleaved by key head"
    EXPERTS = "gate, up and down of every routed expert"


@dataclass(frozen=True)
class ModuleSpec:
    """One module at run time, and how its weights get there."""

    name: str
    style: ParallelStyle
    parts: tuple[Linear, ...]
    shapes: tuple[tuple[int, int], ...]
    """Rows and columns of each part on one rank; for experts, of one expert's three."""
    copies: int = 1
    """How many experts a rank has."""
    kernel: KernelChoice = field(default_factory=KernelChoice)
    obstacles: tuple[Obstacle, ...] = ()
    """Why the kernels ahead of this one in the table did not take it."""
    weight_scale: float | None = None
    """The one scale that the kernel takes for the whole weight. Experts have their own."""
    input_scale: float | None = None
    """The activation scale, or None where activations are scaled at run time."""
    output_factors: tuple[float, ...] = ()
    """For each part, its own scale over `weight_scale`; empty when they all agree."""

    @property
    def is_experts(self) -> bool:
        return self.style is ParallelStyle.EXPERTS

    @property
    def distinct_parts(self) -> tuple[Linear, ...]:
        """All parts of a linear, or the first expert's three projections."""
        return self.parts[:3]

    @property
    def unlike_parts(self) -> tuple[Linear, ...]:
        """All parts, or one expert's if the experts are uniform."""
        return self.distinct_parts if isinstance(self.parts, UniformExperts) else self.parts

    @property
    def stored(self) -> Format:
        """The first quantized part's format."""
        return next((part.format for part in self.distinct_parts if part.format is not PLAIN), PLAIN)

    @property
    def runs_as(self) -> Format:
        return self.stored if self.kernel.keeps_packed else PLAIN

    @property
    def dequantized(self) -> bool:
        return self.kernel.provider is Provider.DEQUANTIZED

    @property
    def why_dequantized(self) -> str:
        return ", and ".join(obstacle.text for obstacle in self.obstacles) if self.dequantized else ""

    @property
    def matrices(self) -> tuple[tuple[int, int], ...]:
        """The rows and columns of each GEMM on one rank: the fused parts', then an expert's `down`."""
        fused, rest = (self.shapes[:2], self.shapes[2:]) if self.is_experts else (self.shapes, ())
        return ((sum(rows for rows, _ in fused), fused[0][1]), *rest)

    @property
    def num_weights(self) -> int:
        return self.copies * sum(rows * columns for rows, columns in self.shapes)


# The key is the last part's name. The value is the fused module's name, its style and its parts.
_FUSED = {
    "v_proj": ("qkv_proj", ParallelStyle.QKV, ("q_proj", "k_proj", "v_proj")),
    "up_proj": ("gate_up_proj", ParallelStyle.GATE_UP, ("gate_proj", "up_proj")),
    "in_proj_z": ("in_proj_qkvz", ParallelStyle.IN_PROJ_QKVZ, ("in_proj_qkv", "in_proj_z")),
    "in_proj_a": ("in_proj_ba", ParallelStyle.IN_PROJ_BA, ("in_proj_b", "in_proj_a")),
}
_FUSED_PARTS = {part for _, _, parts in _FUSED.values() for part in parts}
_SINGLE = {
    "o_proj": ParallelStyle.ROW,
    "out_proj": ParallelStyle.ROW,
    "down_proj": ParallelStyle.ROW,
    LM_HEAD: ParallelStyle.COLUMN,
}


def _local_shape(checkpoint: Checkpoint, style: ParallelStyle, part: Linear, ranks: int) -> tuple[int, int]:
    if style is ParallelStyle.REPLICATED:
        return part.rows, part.columns
    if style is ParallelStyle.ROW or part.name.endswith("down_proj"):
        return part.rows, part.columns // ranks
    if part.name.endswith(("k_proj", "v_proj")):
        # With more ranks than KV heads, each rank has a copy of one head.
        ranks = min(ranks, checkpoint.config.num_key_value_heads)
    return -(-part.rows // ranks), part.columns


def group_modules(
    checkpoint: Checkpoint, options: Options, tensors: Inventory | None = None, *, fuses: bool = True
) -> Iterator[ModuleSpec]:
    """Yields every module of `tensors`, or of the text model, that has a weight matrix."""
    tensors = tensors or checkpoint.tensors
    linears = tensors.linears
    for name, linear in linears.items():
        parent, _, leaf = name.rpartition(".")
        if fuses and leaf in _FUSED:
            fused, style, leaves = _FUSED[leaf]
            name, parts = f"{parent}.{fused}", tuple(linears[f"{parent}.{part}"] for part in leaves)
        elif fuses and leaf in _FUSED_PARTS:
            continue
        else:
            usual = ParallelStyle.COLUMN if leaf in _FUSED_PARTS else ParallelStyle.REPLICATED
            style = _SINGLE.get(leaf, usual)
            parts = (linear,)
        shapes = tuple(_local_shape(checkpoint, style, part, options.head_ranks) for part in parts)
        yield ModuleSpec(name, style, parts, shapes)
    for name, parts in tensors.experts.items():
        ranks, copies = options.expert_tp_size, checkpoint.config.num_experts // options.ep_size
        shapes = tuple(_local_shape(checkpoint, ParallelStyle.EXPERTS, part, ranks) for part in parts[:3])
        yield ModuleSpec(name, ParallelStyle.EXPERTS, parts, shapes, copies)
