"""Groups a checkpoint's linears into the modules that a backend runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

from ..checkpoint import Checkpoint
from ..checkpoint.inventory import Inventory
from ..checkpoint.layout import LM_HEAD
from ..formats import PLAIN, AlikeExperts, Format, Linear
from ..hosts.options.values import Backend, Options
from .kernel import UNQUANTIZED, Kernel, Obstacle, Provider


class Kind(Enum):
    COLUMN = "rows are divided among ranks"
    ROW = "columns are divided among ranks"
    REPLICATED = "every rank has all of it"
    QKV = "q, k and v, one after the other"
    GATE_UP = "gate, then up"
    IN_PROJ_QKVZ = "in_proj_qkv and in_proj_z, interleaved by key head"
    IN_PROJ_BA = "in_proj_b and in_proj_a, interleaved by key head"
    EXPERTS = "gate, up and down of every routed expert"


@dataclass(frozen=True)
class Unit:
    """One module at run time, and how its weights get there."""

    name: str
    kind: Kind
    parts: tuple[Linear, ...]
    shapes: tuple[tuple[int, int], ...]
    """Rows and columns of each part on one rank; for experts, of one expert's three."""
    copies: int = 1
    """How many experts a rank has."""
    kernel: Kernel = UNQUANTIZED
    obstacles: tuple[Obstacle, ...] = ()
    """Why the kernels ahead of this one in the table did not take it."""
    weight_scale: float | None = None
    """The one scale that the kernel takes for the whole weight. Experts have their own."""
    input_scale: float | None = None
    """None where activations are scaled at run time."""
    output_factors: tuple[float, ...] = ()
    """For each part, its own scale over `weight_scale`; empty when they all agree."""

    @property
    def distinct_parts(self) -> tuple[Linear, ...]:
        """One expert speaks for its layer."""
        return self.parts[:3]

    @property
    def unlike_parts(self) -> tuple[Linear, ...]:
        """For a question about formats and shapes that every part must answer."""
        return self.distinct_parts if isinstance(self.parts, AlikeExperts) else self.parts

    @property
    def stored(self) -> Format:
        """Of its first quantized part, if it has one."""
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
        """Rows and columns of each product on one rank: the fused parts', and then an expert's `down`."""
        fused, rest = (self.shapes[:2], self.shapes[2:]) if self.kind is Kind.EXPERTS else (self.shapes, ())
        return ((sum(rows for rows, _ in fused), fused[0][1]), *rest)


# By the last part's name: the module, its kind and its parts.
_FUSED = {
    "v_proj": ("qkv_proj", Kind.QKV, ("q_proj", "k_proj", "v_proj")),
    "up_proj": ("gate_up_proj", Kind.GATE_UP, ("gate_proj", "up_proj")),
    "in_proj_z": ("in_proj_qkvz", Kind.IN_PROJ_QKVZ, ("in_proj_qkv", "in_proj_z")),
    "in_proj_a": ("in_proj_ba", Kind.IN_PROJ_BA, ("in_proj_b", "in_proj_a")),
}
_FUSED_PARTS = {part for _, _, parts in _FUSED.values() for part in parts}
_SINGLE = {"o_proj": Kind.ROW, "out_proj": Kind.ROW, "down_proj": Kind.ROW, LM_HEAD: Kind.COLUMN}


def _local_shape(checkpoint: Checkpoint, kind: Kind, part: Linear, ranks: int) -> tuple[int, int]:
    if kind is Kind.REPLICATED:
        return part.rows, part.columns
    if kind is Kind.ROW or part.name.endswith("down_proj"):
        return part.rows, part.columns // ranks
    if part.name.endswith(("k_proj", "v_proj")):
        # With more ranks than KV heads, each rank has a copy of one head.
        ranks = min(ranks, checkpoint.config.num_key_value_heads)
    return -(-part.rows // ranks), part.columns


def group_units(
    checkpoint: Checkpoint, backend: Backend, options: Options, tensors: Inventory | None = None
) -> Iterator[Unit]:
    """Every module with a weight matrix, as yet without a kernel: of `tensors`, or of the text model."""
    tensors = tensors or checkpoint.tensors
    linears, fuses = tensors.linears, backend is Backend.PYTORCH
    if not backend.is_the_hosts:  # the others spread whole layers over their GPUs
        options = Options()
    for name, linear in linears.items():
        parent, _, leaf = name.rpartition(".")
        if fuses and leaf in _FUSED:
            fused, kind, leaves = _FUSED[leaf]
            name, parts = f"{parent}.{fused}", tuple(linears[f"{parent}.{part}"] for part in leaves)
        elif fuses and leaf in _FUSED_PARTS:
            continue
        else:
            kind = _SINGLE.get(leaf, Kind.COLUMN if leaf in _FUSED_PARTS else Kind.REPLICATED)
            parts = (linear,)
        shapes = tuple(_local_shape(checkpoint, kind, part, options.head_ranks) for part in parts)
        yield Unit(name, kind, parts, shapes)
    for name, parts in tensors.experts.items():
        shapes = tuple(
            _local_shape(checkpoint, Kind.EXPERTS, part, options.expert_tp_size) for part in parts[:3]
        )
        yield Unit(name, Kind.EXPERTS, parts, shapes, checkpoint.config.num_experts // options.ep_size)
