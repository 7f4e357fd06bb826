"""Gives tensors that are stored in an unusual way the names under which the formats know them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter

from ..findings import Qwen35Error, refusal
from ..formats import TensorInfo
from ..formats.integers import RAW_ZEROS
from .config import TextConfig

_STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|gate_proj|up_proj|down_proj)(?:[._](\w+))?")
_STACK_WITH_A_ROLE = re.compile(r"\.experts\.[gud][a-z_]*proj[._]")
_ROLES = {None: "weight", "packed": "weight_packed", "scale": "weight_scale", "scale_2": "weight_scale_2"}
_ROLES |= {"scale_inv": "weight_scale_inv"}
_BY_COLUMN = ("pre_quant_scale", "weight_g_idx")
# The bytes of a symmetric export's zero points, in 4 and in 8 bits, and whether they are then raw.
_SYMMETRIC = {b"\x77": False, b"\x7f": False, b"\x88": True, b"\x80": True}


def _with_raw_zeros(tensors: list[TensorInfo], labelled_raw: bool) -> list[TensorInfo]:
    """GPTQ has two conventions for zero points. A symmetric export shows its own; else the label decides."""
    first = next((tensor for tensor in tensors if tensor.name.endswith(".qzeros")), None)
    if first is None or not _SYMMETRIC.get(bytes(set(first.leading_bytes())), labelled_raw):
        return tensors
    return [
        t._replace(name=t.name.removesuffix("qzeros") + RAW_ZEROS) if t.name.endswith(".qzeros") else t
        for t in tensors
    ]


def stacked_refusal(tensor: TensorInfo) -> Qwen35Error:
    message = f"the quantized experts are stacked, in a layout that we don't read: {tensor}"
    fix = "export the model with one linear for each expert, as ModelOpt and llm-compressor do"
    return refusal("format-unsupported", message, fix, tensor.file)


def _part(tensor: TensorInfo, index: int, count: int, shape: tuple[int, ...]) -> TensorInfo:
    nbytes = tensor.nbytes // count
    return tensor._replace(shape=shape, offset=tensor.offset + index * nbytes, nbytes=nbytes)


def _unstack(tensor: TensorInfo, stem: str, projection: str, role: str, count: int) -> Iterator[TensorInfo]:
    """Yields each expert's slice of a stack. Its rows are consecutive bytes, as are its gate's and up's."""
    if role == "qweight" or not (tensor.is_scalar or tensor.shape[:1] == (count,)):
        raise stacked_refusal(tensor)
    parts = ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)
    for expert in range(count):
        own = tensor if tensor.is_scalar else _part(tensor, expert, count, tensor.shape[1:])
        for half, part in enumerate(parts):
            piece = own
            if len(parts) == 2 and own.shape and not own.is_scalar and role not in _BY_COLUMN:
                if own.shape[0] % 2:
                    raise stacked_refusal(tensor)
                piece = _part(own, half, 2, (own.shape[0] // 2, *own.shape[1:]))
            yield piece._replace(name=f"{stem}.{expert}.{part}.{role}")


def _unstacked(tensors: list[TensorInfo], config: TextConfig) -> tuple[list[TensorInfo], TensorInfo | None]:
    """Returns the tensors with one linear for each quantized expert, and one of the stacks, if any."""
    stacks: dict[str, list[tuple[TensorInfo, str, str]]] = defaultdict(list)
    for tensor in tensors if config.num_experts else ():
        if match := _STACK.fullmatch(tensor.name):
            stacks[match[1]].append((tensor, match[2], _ROLES.get(match[3], match[3])))
    # Two tensors without a suffix are how Transformers stores unquantized experts.
    odd = {
        stem: found for stem, found in stacks.items() if any(not t.name.endswith("_proj") for t, *_ in found)
    }
    if not odd:
        return tensors, None
    replaced = [tensor for found in odd.values() for tensor, *_ in found]
    gone = set(replaced)
    kept = [tensor for tensor in tensors if tensor not in gone]
    for stem, found in odd.items():
        for tensor, projection, role in found:
            if role != "weight_shape":  # `weight_shape` is the stack's, and the config has each expert's.
                kept += _unstack(tensor, stem, projection, role, config.num_experts)
    return kept, replaced[0]


def respelled(
    tensors: list[TensorInfo], config: TextConfig, labelled_raw: bool
) -> tuple[list[TensorInfo], TensorInfo | None]:
    """Returns the renamed tensors, and one in which experts were stacked, if any.

    One search of all the names spares the usual checkpoint any further work.
    """
    names, stack = "\n".join(map(attrgetter("name"), tensors)), None
    if _STACK_WITH_A_ROLE.search(names):
        tensors, stack = _unstacked(tensors, config)
    return _with_raw_zeros(tensors, labelled_raw) if ".qzeros" in names else tensors, stack
