"""The tensors that the host's modules take for a module, in ModelOpt's names."""

from collections.abc import Iterator

import torch

from ..formats import FP8_TENSOR, INT4, NVFP4, PLAIN, Format, Linear, nvfp4
from ..planning.modules import ModuleSpec, ParallelStyle
from ..planning.plan import Plan
from . import repack
from .codecs import dequantize, encoded, int4
from .reader import Reader

Operands = dict[str, torch.Tensor]
_PACKERS = {ParallelStyle.IN_PROJ_QKVZ: repack.pack_qkvz, ParallelStyle.IN_PROJ_BA: repack.pack_ba}


def _int4(part: Linear, reader: Reader) -> Operands:
    """Returns INT4 operands with one value to a byte, for a kernel that computes `value * scale + zero`."""
    stored = encoded(part, reader)
    return {
        "weight": int4.values(part, stored["weight"], slice(0, part.rows)),
        "weight_scale": stored["scale"],
        "weight_zeros": -stored["scale"] * stored.get("zeros", 0),
    }


def _by_rows(part: Linear, runs_as: Format, reader: Reader, dtype: torch.dtype) -> Operands:
    """The operands that have a row for each output, or for each block of outputs."""
    if runs_as is PLAIN:
        return {"weight": dequantize(part, reader, dtype)}
    if runs_as is INT4:
        return _int4(part, reader)
    stored = encoded(part, reader)
    operands = {"weight": stored["weight"]}
    if runs_as is not FP8_TENSOR:
        scale = stored["scale"]
        # A scale for 32 values is, exactly, the same scale twice for 16.
        if runs_as is NVFP4 and (repeats := part.group_size // nvfp4.GROUP) > 1:
            scale = scale.view(torch.uint8).repeat_interleave(repeats, dim=1).view(scale.dtype)
        operands["weight_scale"] = scale
    return operands


def _scalars(runs_as: Format, weight_scale: float | None, input_scale: float | None) -> Operands:
    name = "weight_scale_2" if runs_as is NVFP4 else "weight_scale"
    values = {name: weight_scale, "input_scale": input_scale}
    return {
        key: torch.tensor(value, dtype=torch.float32) for key, value in values.items() if value is not None
    }


def arrange(plan: Plan, module: ModuleSpec, parts: list[Operands]) -> list[Operands]:
    """Orders the parts' rows so that each rank's rows are one contiguous run of each result."""
    config = plan.checkpoint.config
    if module.style in _PACKERS:
        first, second = parts
        return [{name: _PACKERS[module.style](config, first[name], second[name]) for name in first}]
    if module.style is ParallelStyle.QKV:
        heads, ranks = config.num_key_value_heads, plan.target.options.tp_size
        parts[1:] = [{n: repack.repeat_heads(t, heads, ranks) for n, t in part.items()} for part in parts[1:]]
    return parts


def linear_operands(plan: Plan, module: ModuleSpec, reader: Reader, dtype: torch.dtype) -> list[Operands]:
    """Returns the operands for all ranks. Parts that the host concatenates stay apart, and are not copied."""
    parts = arrange(plan, module, [_by_rows(part, module.runs_as, reader, dtype) for part in module.parts])
    scales = (scale and module.parts[0].factor(scale) for scale in (module.weight_scale, module.input_scale))
    scalars = _scalars(module.runs_as, *scales)
    return [part | scalars for part in parts]


def output_factors(plan: Plan, module: ModuleSpec, rank: int) -> torch.Tensor:
    """Returns `module.output_factors`, expanded to one for each of a rank's outputs."""
    pairs = zip(module.parts, map(module.parts[0].factor, module.output_factors), strict=True)
    parts = arrange(plan, module, [{"factor": torch.full((part.rows,), factor)} for part, factor in pairs])
    return torch.cat([part["factor"].chunk(plan.target.options.tp_size)[rank] for part in parts])


def expert_operands(module: ModuleSpec, reader: Reader, dtype: torch.dtype) -> Iterator[list[Operands]]:
    """Yields the operands of gate, up and down for each expert in turn."""
    for start in range(0, len(module.parts), 3):
        parts = module.parts[start : start + 3]
        operands = [_by_rows(part, module.runs_as, reader, dtype) for part in parts]
        if module.runs_as in (FP8_TENSOR, NVFP4):
            gate, up, down = (p.factor(reader.scalar(scale)) for p in parts if (scale := p.tensor_scale))
            *inputs, hidden = (p.factor(reader.scalar(p.input_scale)) for p in parts if p.input_scale)
            # The kernels take one scale for gate and up. An expert is linear in `up`, so the
            # difference moves to `down`, and no weight is re-encoded.
            factor = up / gate
            shared = _scalars(module.runs_as, gate, max(inputs))
            scalars = (shared, shared, _scalars(module.runs_as, down * factor, hidden / factor))
            operands = [rows | more for rows, more in zip(operands, scalars, strict=True)]
        yield operands
