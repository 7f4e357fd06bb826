"""Hands each of the host's modules its weights, once, straight from the shards.

The host's own loop is not used: it reads every tensor many times, takes stray files for shards,
and in later releases skips a module that has no weights without a word.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tqdm import tqdm

from ....checkpoint.config import qwen3_5_folder
from ....checkpoint.layout import LM_HEAD
from ....checkpoint.shards import find_shards
from ....findings import first_few, refusal
from ....formats import FP8_BLOCK, TensorInfo
from ....hosts.patching import HOST_FIX
from ....layers.humming.modules import load_humming
from ....planning.choice import Provider
from ....planning.modules import ModuleSpec
from ....planning.plan import Plan
from ....weights import repack
from ....weights.codecs import read_plain
from ....weights.operands import expert_operands, linear_operands, output_factors
from ....weights.packed import ExpertShard
from ....weights.reader import Reader
from ...trtllm.kv_cache import calibrated_scales
from ...trtllm.runtime.front_end import current_device
from .quantization import scales_at_run_time


class DeferredWeights(dict):
    """What the host's weight loader returns for our checkpoints."""


def defer_reading(
    original: Callable[..., Any], loader: Any, checkpoint_dir: Any, *args: Any, **kwargs: Any
) -> Any:
    folder = qwen3_5_folder(checkpoint_dir)
    if folder is None:
        return original(loader, checkpoint_dir, *args, **kwargs)
    shards = find_shards(folder)
    # Like the host, warm the page cache if the files fit: page faults are slow on network disks.
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    fits = sum(shard.stat().st_size for shard in shards) < memory / 2
    if fits and hasattr(loader, "prefetch_files"):
        loader.prefetch_files([str(shard) for shard in shards])
    return DeferredWeights()


class _Loader:
    def __init__(self, model: Any, plan: Plan) -> None:
        self.model, self.plan, self.reader = model, plan, Reader()
        self.dtype = getattr(torch, plan.dtype)
        self.rank, self.ranks = model.model_config.mapping.tp_rank, plan.target.options.tp_size

    def is_here(self, module_name: str) -> bool:
        """Whether a module is on this pipeline stage. The host strips the parameters of the others."""
        return next(self.model.get_submodule(module_name).parameters(), None) is not None

    def _experts(self, spec: ModuleSpec) -> dict[str, torch.Tensor]:
        renamed = {"weight_scale": "weight_scale_inv"} if spec.runs_as is FP8_BLOCK else {}
        return {
            f"{index}.{part}.{renamed.get(name, name)}": tensor
            for index, expert in enumerate(expert_operands(spec, self.reader, self.dtype))
            for part, operands in zip(("w1", "w3", "w2"), expert, strict=True)
            for name, tensor in operands.items()
        }

    def load_module(self, spec: ModuleSpec) -> None:
        module = self.model.get_submodule(spec.name)
        if spec.kernel.provider is Provider.HUMMING:
            shard = module.shard if spec.is_experts else ExpertShard()
            load_humming(module.humming, self.plan, spec, self.reader, current_device(), self.rank, shard)
            return
        if spec.is_experts:
            module.load_weights([self._experts(spec)])
            return
        parts = linear_operands(self.plan, spec, self.reader, self.dtype)
        if scales_at_run_time(spec):  # The host insists on an input scale. Each forward pass replaces it.
            parts = [part | {"input_scale": torch.tensor(1.0)} for part in parts]
        module.load_weights(parts)
        if spec.output_factors:
            module.output_factors.copy_(output_factors(self.plan, spec, self.rank))

    def load_plain(self, name: str, stored: TensorInfo) -> None:
        owner, _, leaf = name.rpartition(".")
        module, tensor = self.model.get_submodule(owner), read_plain(stored, self.reader)
        if owner.endswith("conv1d"):
            tensor = repack.convolution_by_rank(self.plan.checkpoint.config, tensor, self.ranks)
        if leaf != "weight":  # These are A_log and dt_bias, which have one value per head.
            getattr(module, leaf).copy_(tensor.chunk(self.ranks)[self.rank])
        elif hasattr(module, "load_weights"):
            module.load_weights([{"weight": tensor}])
        else:
            module.weight.copy_(tensor)


def _require_complete(model: Any, plan: Plan) -> None:
    planned = {*(spec.name for spec in plan.modules), *plan.plain_tensors}
    planned |= {name.removesuffix(".weight") for name in planned} | {LM_HEAD, "draft_model"}
    left = [
        name
        for name, _ in model.named_parameters()
        if not any(name.rsplit(".", depth)[0] in planned for depth in range(name.count(".") + 1))
    ]
    if left:
        message = f"this TensorRT-LLM's model has parameters that no tensor fills: {first_few(left)}"
        raise refusal("host-unsupported", message, HOST_FIX)


@torch.no_grad()
def load_modules(model: Any, plan: Plan, specs: Sequence[ModuleSpec]) -> None:
    loader = _Loader(model, plan)
    here = [spec for spec in specs if loader.is_here(spec.name)]
    for spec in tqdm(here, desc="Loading weights", disable=None):
        loader.load_module(spec)


@torch.no_grad()
def load_planned(model: Any, plan: Plan, weights: Any) -> None:
    if not isinstance(weights, DeferredWeights):
        message = "Qwen3.5 loads only from a checkpoint folder, not from a custom loader or a live update"
        raise refusal("weight-source-unsupported", message, "save the weights, and start a new LLM on them")
    _require_complete(model, plan)
    loader = _Loader(model, plan)
    for name, stored in plan.plain_tensors.items():
        if loader.is_here(name.rpartition(".")[0]):
            loader.load_plain(name, stored)
    load_modules(model, plan, plan.modules)
    for name, scale in calibrated_scales(plan.checkpoint).items() if plan.fp8_kv_cache else ():
        backend = model.get_submodule(name).attn
        if hasattr(backend, "kv_scale_quant_orig"):  # Only the TRTLLM attention has scales.
            backend.kv_scale_quant_orig = torch.tensor([scale], dtype=torch.float32, device=current_device())
            backend.kv_scale_orig_quant = 1 / backend.kv_scale_quant_orig
