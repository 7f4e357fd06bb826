"""A checkpoint as a Transformers text model."""

import inspect
import os
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from ....checkpoint import Checkpoint, cached_checkpoint
from ....checkpoint.config import TextConfig
from ....checkpoint.files import find_folder
from ....checks import check_plan
from ....findings import Finding, log, refusal, stop_on_errors
from ....hosts.gpus import OLDEST_SM, Gpu
from ....hosts.options.values import Backend, Options
from ....layers.humming.verification import verified
from ....planning.plan import Plan
from ....planning.planner import plan_on
from ....planning.target import Target
from ..engine import EmbeddedEngine
from .loading import WeightLoader
from .placement import Devices, connect, find_devices, place
from .plain_operations import use_plain_operations


def require_transformers() -> None:
    if not hasattr(transformers, "Qwen3NextForCausalLM"):
        installed = transformers.__version__
        message = f"the embedded engine needs Transformers 4.57 or later, and {installed} is here"
        raise refusal("transformers-too-old", message, "install this package in an environment of its own")


def skeleton(config: TextConfig, dtype: torch.dtype, plain_operations: bool = False) -> Any:
    """Returns the model without weights: Qwen3.5, or under Transformers 4.57 the equivalent Qwen3-Next."""
    family = "Qwen3_5Moe" if config.num_experts else "Qwen3_5"
    if hasattr(transformers, f"{family}ForCausalLM"):
        rope = config.rope_parameters()
        settings = getattr(transformers, f"{family}TextConfig")(**config.settings(), rope_parameters=rope)
    else:
        require_transformers()
        family, settings = "Qwen3Next", transformers.Qwen3NextConfig(**config.qwen3_next_settings())
    model_class, options = getattr(transformers, f"{family}ForCausalLM"), {}
    if plain_operations and (modeling := inspect.getmodule(model_class)):
        use_plain_operations(modeling)
        if hasattr(settings, "_experts_implementation"):  # the default is a grouped GEMM in BF16
            options["experts_implementation"] = "eager"
    with torch.device("meta"):
        model = model_class._from_config(settings, dtype=dtype, **options)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)  # It is computed, not loaded.
    return model


def check_checkpoint(
    checkpoint: Checkpoint, dtype: torch.dtype | str = "auto", gpu: Gpu | None = None
) -> tuple[Plan, Sequence[Finding]]:
    """Raises what would stop the load, without reading the weights."""
    target = Target(Backend.TRANSFORMERS, gpu, Options(dtype=str(dtype).removeprefix("torch.")))
    plan = plan_on(EmbeddedEngine(), checkpoint, target)
    findings = check_plan(plan)
    stop_on_errors(findings, force=target.switches.force)
    return plan, findings


def load_on(path: str | os.PathLike[str], dtype: torch.dtype | str, devices: Devices) -> Any:
    checkpoint = cached_checkpoint(find_folder(path))
    plan, findings = check_checkpoint(checkpoint, dtype, devices.gpu)
    log(findings)
    plan = verified(plan, place(plan, devices).of)
    is_old = devices.gpu is not None and devices.gpu.sm < OLDEST_SM
    model = skeleton(checkpoint.config, getattr(torch, plan.dtype), plain_operations=is_old)
    placement = place(plan, devices)
    WeightLoader(model, plan, placement).load()
    connect(model, placement)
    model.config.name_or_path = model.name_or_path = str(checkpoint.folder)
    model.generation_config.eos_token_id = list(checkpoint.stop_token_ids) or None
    return model.eval()


def load_model(
    path: str | os.PathLike[str], dtype: torch.dtype | str = "auto", device: torch.device | str = "cpu"
) -> Any:
    """The checkpoint's text model in Transformers. Activations and the KV cache are in `dtype`.

    On the CPU, quantized weights are decoded to `dtype`. With `device="cuda"` they stay packed where
    Humming has a kernel or the model would not fit otherwise, and layers are spread over as many
    GPUs as they need. Raises `Qwen35Error` for a checkpoint that would give wrong results.
    """
    return load_on(path, dtype, find_devices(device))
