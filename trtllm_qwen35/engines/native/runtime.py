"""On a host with its own Qwen3.5 we leave the model alone, and mend only arguments that would go wrong."""

import copy
import pkgutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...checkpoint.checkpoint import read_checkpoint
from ...checkpoint.config import qwen3_5_folder
from ...checkpoint.files import download_config, find_folder
from ...checks import check_plan
from ...findings import Qwen35Error, Severity, log, logger, stop_on_errors
from ...hosts.options.arguments import Arguments
from ...hosts.options.values import Backend
from ...planning.plan import Plan
from ..trtllm.runtime.front_end import plan_here
from ..trtllm.runtime.llm_api import pad_bias
from .checks.kernels import kv_cache
from .view import cached_view, needs_view


def _plan(model: Any, arguments: dict[str, Any]) -> Plan | None:
    """Plans a Qwen3.5 checkpoint. A refusal is only logged, since a host may know more than we do."""
    try:
        download_config(model, revision := arguments.get("revision"))
        if qwen3_5_folder(model, revision):
            checkpoint = read_checkpoint(find_folder(model, revision), arguments.get("model_kwargs"))
            return plan_here(checkpoint, Backend.PYTORCH, Arguments(arguments))[0]
    except Qwen35Error as refused:
        log(refused.findings)
    except Exception:
        logger.debug("could not check %s", model, exc_info=True)
    return None


def _with_state_dtype(cache: Any, dtype: str) -> Any:
    """Left to itself, the host keeps the state in the model's 16-bit type."""
    if isinstance(cache, dict):
        return cache | {"mamba_ssm_cache_dtype": dtype}
    cache = (
        copy.copy(cache) if cache else pkgutil.resolve_name("tensorrt_llm.llmapi.llm_args:KvCacheConfig")()
    )
    cache.mamba_ssm_cache_dtype = dtype
    return cache


def build_with_advice(original: Callable[..., Any], llm: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Findings are only logged, except for a KV cache with which the host would answer wrongly."""
    if kwargs.get("backend") not in (None, "pytorch"):
        return original(llm, model, *args, **kwargs)
    if plan := _plan(model, kwargs):
        stop_on_errors(kv_cache(plan), force=plan.target.switches.force)
        findings = (finding for finding in check_plan(plan) if finding.severity is not Severity.NOTE)
        log(replace(finding, forceable=False) for finding in findings)
        llm.qwen35_vocab_size = plan.checkpoint.config.vocab_size
        if plan.target.options.state_dtype == "auto":
            kwargs["kv_cache_config"] = _with_state_dtype(kwargs.get("kv_cache_config"), plan.state.dtype)
        if needs_view(plan):
            model = str(cached_view(plan.checkpoint.folder, Path(model).resolve().name))
    return original(llm, model, *args, **kwargs)


def with_whole_bias(original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> Any:
    """Pads `logit_bias`: a short one crashes early native hosts, like classic ones. Later hosts pad it."""
    params = original(llm, *args, **kwargs)
    if vocab_size := getattr(llm, "qwen35_vocab_size", None):
        pad_bias(params, vocab_size)
    return params
