"""llama.cpp has a kernel for each GGUF type, so the question is which type holds a weight."""

from collections.abc import Sequence
from enum import Enum

from ...checkpoint import Checkpoint
from ...formats import INT4, NVFP4, PLAIN, Linear, integers, nvfp4
from ...planning.choice import Obstacle, Provider, Reason
from ...planning.kernel import Kernel
from ...planning.modules import ModuleSpec
from ...planning.target import Target


class GgufType(Enum):
    """A GGUF type, under GGUF's name, with the number of values and of bytes in one block."""

    F32 = ("F32", 1, 4)
    F16 = ("F16", 1, 2)
    BF16 = ("BF16", 1, 2)
    Q8_0 = ("Q8_0", 32, 34)
    Q4_0 = ("Q4_0", 32, 18)
    Q4_1 = ("Q4_1", 32, 20)
    Q4_K = ("Q4_K", 256, 144)
    NVFP4 = ("NVFP4", 64, 36)

    def __init__(self, _name: str, block: int, block_bytes: int) -> None:
        self.block, self.block_bytes = block, block_bytes

    def nbytes(self, values: int) -> int:
        return values // self.block * self.block_bytes


OTHER_TYPE = Obstacle(Reason.UNSUPPORTED, "they are written in another GGUF type")


def _four_bit_type(parts: Sequence[Linear], run: int, *, readable: bool) -> GgufType | None:
    """Returns a 4-bit type that takes the codes unchanged, if any. `run` columns must stay together."""
    columns = parts[0].columns

    def scales_span(count: int) -> bool:
        return run % count == 0 and all(part.group_size % count == 0 for part in parts)

    if parts[0].format is NVFP4:
        return GgufType.NVFP4 if scales_span(nvfp4.GROUP) and columns % GgufType.NVFP4.block == 0 else None
    if parts[0].format is not INT4 or not scales_span(GgufType.Q4_0.block):
        return None
    if readable and any(map(integers.is_reordered, parts)):
        return None
    if all(map(integers.is_symmetric, parts)):
        return GgufType.Q4_0
    # Q4_K is a tenth smaller than Q4_1, and its 6-bit scales are fine enough for two groups a block.
    two_groups_a_block = columns % GgufType.Q4_K.block == 0 and scales_span(GgufType.Q4_K.block // 2)
    return GgufType.Q4_K if two_groups_a_block else GgufType.Q4_1


def gguf_type(checkpoint: Checkpoint, parts: Sequence[Linear]) -> GgufType:
    """Returns the GGUF type for one linear, or for several that are stacked into one tensor."""
    first = parts[0]
    if first.name.endswith((".gate", "shared_expert_gate")):
        return GgufType.F32
    smoothed = any(part.pre_quant_scale for part in parts)
    if all(part.format is PLAIN for part in parts):
        alike = len({part.weight.dtype for part in parts}) == 1
        return GgufType[first.weight.dtype] if alike and not smoothed else GgufType.F32
    if len({part.format for part in parts}) == 1 and not smoothed:
        # The columns of out_proj are value heads, which llama.cpp wants in another order.
        run = checkpoint.config.linear_value_head_dim if first.name.endswith("out_proj") else first.columns
        if found := _four_bit_type(parts, run, readable=not checkpoint.headers_only):
            return found
    return GgufType.Q8_0 if first.columns % GgufType.Q8_0.block == 0 else GgufType.F32


class GgufKernel(Kernel):
    provider = Provider.LLAMA_CPP

    def __init__(self, kind: GgufType) -> None:
        self.kind = kind

    def obstacle(self, checkpoint: Checkpoint, module: ModuleSpec, target: Target) -> Obstacle | None:
        """It takes the modules that are written in its type. The first expert decides for its layer."""
        return None if gguf_type(checkpoint, module.parts[:1]) is self.kind else OTHER_TYPE

    def nbytes(self, module: ModuleSpec, dtype: str) -> int:
        return self.kind.nbytes(module.num_weights)

    def describe(self, module: ModuleSpec) -> str:
        return f"{self.provider.value} {self.kind.name}"
