"""Names the tool that wrote tensors which we can't read."""

import re
from collections.abc import Iterator, Sequence

from ..findings import Finding, error, warning
from ..formats import TensorInfo
from .shards import saved_format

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
_MLX, _GGUF, _MEGATRON = "MLX's layout", "llama.cpp's layout", "Megatron's layout"
_PEFT = "PEFT's layout, with an adapter that is not merged"
_ORIGINAL = "pass the model in Transformers' layout that this was converted from"
_LAYOUT_FIXES = {
    _MLX: f"serve it with mlx-lm, or {_ORIGINAL}; for a fine-tune, merge MLX's adapter into that model "
    "with `trtllm-qwen35 convert ADAPTER OUT --base BASE`",
    _GGUF: f"serve the GGUF file with llama.cpp, or {_ORIGINAL}",
    _MEGATRON: "export it to Transformers' layout with the tool that trained it",
    _PEFT: "save the result of PEFT's merge_and_unload()",
}
# These names show a layout even where nothing is quantized.
_LAYOUT_SIGNS = {
    _MLX: re.compile(r".*\.switch_mlp\..*"),
    _GGUF: re.compile(r"blk\.\d+\.(attn|ffn|ssm)_.*"),
    _MEGATRON: re.compile(r".*decoder\.layers\.\d+\.self_attention\..*"),
    _PEFT: re.compile(r".*\.base_layer\.weight"),
    "Qwen3-Next's layout, with fused input projections": re.compile(r".*\.in_proj_qkvz\..*"),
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


def _saved_by_mlx(tensors: Sequence[TensorInfo]) -> bool:
    return bool(tensors) and saved_format(tensors[0].file) == "mlx"


def _unquantized_layouts(tensors: Sequence[TensorInfo]) -> Iterator[tuple[str, str]]:
    """Yields each foreign layout with the evidence for it.

    Odd axes count only if every layer has them, since damage would be uneven.
    """
    convolutions = [tensor.shape for tensor in tensors if tensor.name.endswith("conv1d.weight")]
    if convolutions and all(len(shape) == 3 and shape[1] > shape[2] == 1 for shape in convolutions):
        yield _MLX, f"the convolutions are {list(convolutions[0])}, with their last two axes swapped"
    if _saved_by_mlx(tensors):
        yield _MLX, "the shards' metadata says so"
    for layout, sign in _LAYOUT_SIGNS.items():
        if name := next((tensor.name for tensor in tensors if sign.fullmatch(tensor.name)), None):
            yield layout, f"a tensor is named {name}"
    if convolutions and all(len(shape) == 2 for shape in convolutions):
        yield _GGUF, f"the convolutions are {list(convolutions[0])}, without their middle axis"
    gate_ups, downs = (
        {tensor.shape for tensor in tensors if tensor.name.endswith(f".experts.{part}")}
        for part in ("gate_up_proj", "down_proj")
    )
    if len(downs) == 1 and len(down := downs.pop()) == 3 and gate_ups == {(down[0], down[2], 2 * down[1])}:
        yield "Qwen3-VL's layout of experts", "each expert has a row for each input"


def mlx_label(tensors: Sequence[TensorInfo], place: object) -> Iterator[Finding]:
    """Warns if MLX saved tensors that fit our layout, since shapes can't show whether the norms are MLX's."""
    if _saved_by_mlx(tensors):
        message = "the shards say that MLX saved them, but are read in Transformers' layout, which they fit"
        fix = f"if the replies are poor, the norms have the 1 that MLX adds to them: {_ORIGINAL}"
        yield warning("metadata-mismatch", message, fix, place)


def foreign_layout(tensors: Sequence[TensorInfo], declared: str, place: object) -> Finding | None:
    """`declared` is what the metadata names and we don't know, if anything."""
    names = "\n".join(tensor.name for tensor in tensors)
    tool = next((tool for sign, tool in _SIGNS.items() if sign in names), None) or _by_layout(tensors)
    if not tool and not declared:
        for layout, sign in _unquantized_layouts(tensors):
            message = f"these weights are in {layout}, which we don't read: {sign}"
            return error("format-unsupported", message, _LAYOUT_FIXES.get(layout, _ORIGINAL), place)
        return None
    what = f"these weights were written by {tool}, which" if tool else declared
    if tool and declared:
        what = f"these weights were written by {tool} ({declared}), which"
    return error("format-unsupported", f"{what} is not supported", FIX, place)
