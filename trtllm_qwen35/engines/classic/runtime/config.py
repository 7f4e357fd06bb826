"""A Qwen3.5 checkpoint's `ModelConfig`, and the plan that follows from one."""

import copy
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tensorrt_llm._torch.models.checkpoints.hf.config_loader import HfConfigLoader
from tensorrt_llm.models.modeling_utils import QuantConfig
from transformers import PretrainedConfig

from ....checkpoint import Checkpoint, cached_checkpoint
from ....checkpoint.config import qwen3_5_folder
from ....checkpoint.files import Json
from ....checks import check_plan
from ....findings import stop_on_errors
from ....hosts.capabilities import probe_host
from ....hosts.options.arguments import Arguments
from ....hosts.options.reader import OptionReader, read_common_options
from ....hosts.options.values import Backend
from ....layers.humming.verification import verified
from ....planning.plan import Plan
from ....planning.target import Switches, model_dtype
from ...trtllm.drafting import drafting
from ...trtllm.runtime.front_end import current_device, worker_plan

QWEN3_NEXT = "Qwen3NextForCausalLM"
# The host picks the model's class, and by that its input processor, from the architecture.
WITH_VISION = "Qwen3_5WithVisionForConditionalGeneration"


class Qwen35HostConfig(PretrainedConfig):
    """The flat settings that the host's Qwen3-Next reads, and where the weights are."""

    model_type = "qwen3_5"


def _requested_dtype(overrides: Json | None) -> str:
    given = overrides or {}
    return str(given.get("dtype") or given.get("torch_dtype") or "auto").removeprefix("torch.")


def _pretrained_config(checkpoint: Checkpoint, overrides: Json | None) -> Qwen35HostConfig:
    text, takes_images = checkpoint.config, checkpoint.has_vision and Switches.from_environment().vision
    settings = text.qwen3_next_settings() | {
        "architectures": [WITH_VISION if takes_images else checkpoint.architecture],
        "max_position_embeddings": text.longest_context,  # the rows of the host's table of angles
        "hidden_act": "silu",
        "attention_bias": False,
        "num_nextn_predict_layers": 1,  # The host runs the MTP head's one layer for each draft token.
        "full_attention_interval": text.full_attention_interval,
        "eos_token_id": list(checkpoint.configured_stops),
        "dtype": getattr(torch, model_dtype(text, _requested_dtype(overrides))),
        "name_or_path": str(checkpoint.folder),
        "config_overrides": overrides,
        "front_end_options": {},
        "rejected_modules": [],
    }
    config = Qwen35HostConfig()
    # These are not passed as keywords, because Transformers 5 would rewrite the RoPE settings into a form
    # that the host can't read.
    for key, value in settings.items():
        setattr(config, key, value)
    return config


def read_model_config(
    original: Callable[..., Any], cls: Any, checkpoint_dir: Any, *args: Any, **kwargs: Any
) -> Any:
    """Stands in for `ModelConfig.from_pretrained`, which can't read several of ModelOpt's formats."""
    folder = qwen3_5_folder(checkpoint_dir)
    if folder is None:
        return original(cls, checkpoint_dir, *args, **kwargs)
    overrides = kwargs.get("model_kwargs")
    checkpoint = cached_checkpoint(folder, overrides)
    fields = {field.name for field in dataclasses.fields(cls)}
    settings = {key: value for key, value in kwargs.items() if key in fields}
    if settings.get("moe_backend") == "AUTO":
        settings["moe_backend"] = cls.resolve_moe_backend("AUTO", QWEN3_NEXT)
    # The quant config names no global algorithm, since the model gives each module its own from the plan. It
    # names none for the KV cache either, because no option could then turn that off. The front end asks for
    # an FP8 KV cache where it works.
    pretrained = _pretrained_config(checkpoint, overrides)
    config = cls(pretrained_config=pretrained, quant_config=QuantConfig(), **settings)
    config._frozen = True
    return config


class ConfigLoader(HfConfigLoader):
    """Carries the front end's options to the workers."""

    def __init__(self, dtype: str, options: Json) -> None:
        self.dtype, self.options = dtype, options

    def load(self, checkpoint_dir: str, **kwargs: Any) -> Any:
        overrides = {**(kwargs.pop("model_kwargs", None) or {}), "dtype": self.dtype}
        config = super().load(checkpoint_dir, model_kwargs=overrides, **kwargs)
        config.pretrained_config.front_end_options = self.options
        return config


def copy_with(model_config: Any, **changes: Any) -> Any:
    """Returns a shallow copy of a frozen `ModelConfig`. It shares `extra_attrs`, where layers register."""
    result = copy.copy(model_config)
    vars(result).update(changes)
    return result


def plan_for(model_config: Any) -> Plan:
    config, mapping = model_config.pretrained_config, model_config.mapping
    checkpoint = cached_checkpoint(Path(config.name_or_path), config.config_overrides)
    if sent := config.front_end_options:
        return worker_plan(checkpoint, Backend.PYTORCH, sent, config.rejected_modules)
    # With a checkpoint loader of the user's own, a worker knows only what its `ModelConfig` says.
    known = {
        "tensor_parallel_size": mapping.tp_size,
        "pipeline_parallel_size": mapping.pp_size,
        "context_parallel_size": mapping.cp_size,
        "moe_expert_parallel_size": mapping.moe_ep_size,
        "enable_attention_dp": mapping.enable_attention_dp,
        "moe_config": {"backend": model_config.moe_backend},
        "model_kwargs": {"dtype": config.dtype},
        "speculative_config": model_config.spec_config,
        "lora_config": model_config.lora_config,
        "kv_cache_config": {"enable_block_reuse": False},
    }
    options = dataclasses.asdict(read_common_options(OptionReader(Arguments(known), probe_host())))
    return worker_plan(checkpoint, Backend.PYTORCH, options, config.rejected_modules)


def verify_config(original: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
    """Checks the plan and its kernels. This is a worker's last step before it builds the tensorless model."""
    model_config = original(loader, *args, **kwargs)
    if isinstance(model_config.pretrained_config, Qwen35HostConfig):
        plan = plan_for(model_config)
        stop_on_errors(check_plan(plan), force=plan.target.switches.force)
        if drafting(plan):
            # Host fault, before 1.3.0rc0: without this, drafts with the 27B's 6 query heads to a KV head go
            # to precompiled attention kernels that don't exist. It is the default of later releases.
            os.environ.setdefault("TRTLLM_ENABLE_XQA_JIT", "1")
        rejected = verified(plan, current_device).target.rejected
        model_config.pretrained_config.rejected_modules = sorted(rejected)
    return model_config
