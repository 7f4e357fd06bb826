"""Names the tool that wrote tensors which we can't read."""

from collections.abc import Sequence

from ..findings import Finding, error
from ..formats import TensorInfo

FIX = (
    "serve the BF16 model, or an export in NVFP4, FP8, INT4 or INT8 by ModelOpt, compressed-tensors, "
    "AutoRound, AWQ or GPTQ"
)
# A part of a tensor's name that only this tool writes.
_SIGNS = {
    ".weight.absmax": "bitsandbytes",
    ".weight.quant_state": "bitsandbytes",
    ".SCB": "bitsandbytes",
    ".W_q": "HQQ",
    ".trellis": "ExLlamaV3",
    ".q_weight": "ExLlamaV2",
    ".biases": "MLX",
    "._weight_qdata": "torchao",
    ".weight._data": "Quanto",
    ".codebooks": "AQLM",
    ".theta": "ParoQuant",
    ".scaled_zeros": "llm-awq",
}


def _by_layout(tensors: Sequence[TensorInfo]) -> str | None:
    by_name = {tensor.name: tensor for tensor in tensors}
    for tensor in tensors:
        module, _, leaf = tensor.name.rpartition(".")
        if leaf.endswith(("scale", "scales")) and tensor.dtype in ("U8", "F8_E8M0"):
            return "the MX formats (MXFP4 or MXFP8)"
        if leaf == "B" and f"{module}.s" in by_name:
            return "Marlin's own format"
        zeros, scales = by_name.get(f"{module}.qzeros"), by_name.get(f"{module}.scales")
        if leaf == "qweight" and zeros and scales and len(zeros.shape) == len(scales.shape) == 2:
            bits = 32 * zeros.shape[1] / max(scales.shape[1], 1)
            if bits in (2, 3, 5, 6, 7):
                return f"{bits:.0f}-bit GPTQ or AutoRound"
    return None


def foreign_layout(tensors: Sequence[TensorInfo], declared: str, place: object) -> Finding | None:
    """`declared` is what the metadata names and we don't know, if anything."""
    names = "\n".join(tensor.name for tensor in tensors)
    tool = next((tool for sign, tool in _SIGNS.items() if sign in names), None) or _by_layout(tensors)
    if not tool and not declared:
        return None
    what = f"these weights were written by {tool}, which" if tool else declared
    if tool and declared:
        what = f"these weights were written by {tool} ({declared}), which"
    return error("format-unsupported", f"{what} is not supported", FIX, place)
