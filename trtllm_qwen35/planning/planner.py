"""Makes a plan: groups the linears into modules, and gives each its kernel and its scales."""

from collections.abc import Callable
from dataclasses import replace

from ..checkpoint import Checkpoint
from ..checkpoint.shards import read_scalar
from ..formats import TensorInfo
from ..hosts.options.values import Options
from .kernel import choose_kernel
from .modules import ModuleSpec, ParallelStyle, group_modules
from .plan import Engine, Plan
from .target import Target


def with_scales(module: ModuleSpec, read: Callable[[TensorInfo], float]) -> ModuleSpec:
    """A kernel takes one scale where fused parts may each have their own.

    The host would re-encode the weights to the largest. We keep their bytes, and multiply each
    part's outputs by what its scale lacks.
    """
    scales = [read(scale) for part in module.parts if (scale := part.tensor_scale)]
    if not scales:
        return module
    inputs = [read(part.input_scale) for part in module.parts if part.input_scale]
    return replace(
        module,
        weight_scale=scales[0],
        input_scale=max(inputs, key=module.parts[0].factor) if len(inputs) == len(scales) else None,
        output_factors=tuple(scale / scales[0] for scale in scales) if len(set(scales)) > 1 else (),
    )


def _fold_up_into_down(modules: dict[str, ModuleSpec]) -> None:
    """An MLP is linear in `up`, so its factor can move to `down_proj`'s scale, where it is free."""
    gate_ups = (module for module in modules.values() if module.style is ParallelStyle.GATE_UP)
    for gate_up in [module for module in gate_ups if module.output_factors]:
        down = modules[gate_up.name.replace("gate_up_proj", "down_proj")]
        if down.weight_scale is not None:
            factor = gate_up.output_factors[1]
            modules[gate_up.name] = replace(gate_up, output_factors=())
            modules[down.name] = replace(
                down,
                weight_scale=down.weight_scale * factor,
                input_scale=down.input_scale and down.input_scale / factor,
            )


def plan_on(engine: Engine, checkpoint: Checkpoint, target: Target) -> Plan:
    target = engine.resolve(Plan(checkpoint, engine, target, ()))
    empty = Plan(checkpoint, engine, target, ())
    division = target.options if engine.tensor_parallel else Options()
    kernels, modules = engine.kernels(target), {}
    for tensors in engine.inventories(empty):
        for module in group_modules(checkpoint, division, tensors, fuses=engine.fuses_projections):
            module = choose_kernel(kernels, checkpoint, module, target)
            if module.kernel.keeps_packed and not module.is_experts:
                module = with_scales(module, (lambda _: 1.0) if checkpoint.headers_only else read_scalar)
            modules[module.name] = module
    _fold_up_into_down(modules)
    return replace(empty, modules=tuple(modules.values()))
