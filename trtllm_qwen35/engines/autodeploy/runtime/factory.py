"""How AutoDeploy's workers build and load the model."""

import functools
from pathlib import Path
from typing import Any

import torch
from tensorrt_llm._torch.auto_deploy.custom_ops import attention_interface
from tensorrt_llm._torch.auto_deploy.models.factory import FullModelExportInfo
from tensorrt_llm._torch.auto_deploy.models.hf import AutoModelForCausalLMFactory
from torch.export import Dim

from ....checkpoint import cached_checkpoint
from ....checks import check_plan
from ....findings import stop_on_errors
from ....hosts.adapters.tokenizer import load_tokenizer
from ....hosts.options.values import Backend
from ....layers.humming.verification import verified
from ....planning.plan import Plan
from ...trtllm.runtime.front_end import current_device, worker_plan
from .loading import load_humming_modules, load_planned
from .model import Qwen35ForCausalLM

NAME = "Qwen35ForCausalLM"
# A factory gets few of an `LLM`'s options besides `model_kwargs`, so ours travel there under this key.
OPTIONS_KEY = "trtllm_qwen35"


class _ExportInfo(FullModelExportInfo):
    def _init_dynamic_shape_lookup(self) -> dict[str, Any]:
        # Host fault: it demands a dynamic batch dimension, but with max_batch_size 1 its example input has
        # none.
        return {name: {0: Dim.AUTO, 1: Dim.DYNAMIC} for name in ("input_ids", "position_ids")}


class Qwen35Factory(AutoModelForCausalLMFactory):
    @functools.cached_property
    def plan(self) -> Plan:
        checkpoint = cached_checkpoint(Path(self.model), self.model_kwargs)
        return worker_plan(checkpoint, Backend.AUTODEPLOY, self.model_kwargs.get(OPTIONS_KEY, {}))

    @property
    def vocab_size_padded(self) -> int:
        return self.plan.checkpoint.config.vocab_size

    def _load_quantization_config(self, fetched_dir: str) -> None:
        """Does nothing: the plan decides. The host's reader forces float16 and rejects several formats."""

    def _build_model(self, device: Any) -> torch.nn.Module:
        stop_on_errors(check_plan(self.plan), force=self.plan.target.switches.force)
        self.plan = verified(self.plan, current_device)
        return Qwen35ForCausalLM(self.plan).eval()

    def get_export_infos(self, model: torch.nn.Module) -> list[Any]:
        return [_ExportInfo()]

    def load_or_random_init(self, model: torch.nn.Module, device: Any, *args: Any, **kwargs: Any) -> None:
        if self.skip_loading_weights:
            super().load_or_random_init(model, device, *args, **kwargs)
            # Humming's parameters have no shape until they load.
            load_humming_modules(model, self.plan, torch.device(device))
        else:
            load_planned(model, self.plan, torch.device(device))

    def get_cache_config(self) -> Any:
        return attention_interface.CacheConfig(dtype=torch.float8_e4m3fn if self.plan.fp8_kv_cache else None)

    def get_cache_config_updates(self) -> dict[str, str]:
        """Later hosts call this instead of `get_cache_config`."""
        return {"dtype": "fp8"} if self.plan.fp8_kv_cache else {}

    def init_tokenizer(self) -> Any:
        """Loads the tokenizer ourselves, because the host's default would run a checkpoint's code unasked."""
        given = {k: v for k, v in self.tokenizer_kwargs.items() if k != "trust_remote_code"}
        return load_tokenizer(Path(self.tokenizer), **given)
