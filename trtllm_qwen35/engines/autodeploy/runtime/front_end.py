"""Chooses our model, refuses what can't work and sets safe defaults, in the process that makes the `LLM`."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tensorrt_llm._torch.auto_deploy.llm import DemoLLM
from tensorrt_llm._torch.auto_deploy.llm_args import LlmArgs

from ....checkpoint import cached_checkpoint
from ....checkpoint.files import Json
from ....findings import Finding, error, log, note, warning
from ....hosts.options.arguments import Arguments
from ....hosts.options.values import KV, Backend, Key
from ....planning.plan import Plan
from ...trtllm.runtime import front_end
from ...trtllm.runtime.llm_api import OurModel, our_model
from ...trtllm.runtime.model_types import register_model_types
from ..routing import our_folder
from . import factory

# The host refuses these with advice to use world_size, which can't work for this model either.
_PARALLEL = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "context_parallel_size",
    "moe_expert_parallel_size",
)
_LARGEST_CACHE_SHARE = 0.8  # the host compiles the model after it has sized the cache


def _chosen(given: Json, args: Any, name: str) -> Any:
    """Returns an option's value, or None if the user set it neither here nor in a `yaml_extra` file."""
    value = getattr(args, name)
    return value if given.get(name) is not None or value != LlmArgs.model_fields[name].default else None


def _cache_settings(given: Json) -> Json:
    """Returns the KV cache settings that the user gave. The host's validation marks all as set."""
    cache = given.get("kv_cache_config") or {}
    return dict(cache) if isinstance(cache, dict) else {k: getattr(cache, k) for k in cache.model_fields_set}


def _arguments(given: Json, args: Any) -> Arguments:
    overrides: dict[Key, Any] = {(name,): given.get(name) for name in _PARALLEL}
    overrides |= {(name,): _chosen(given, args, name) for name in ("max_batch_size", "max_seq_len")}
    overrides[KV, "enable_block_reuse"] = _cache_settings(given).get("enable_block_reuse")
    return Arguments(args, overrides)


def _host_findings(args: Any, plan: Plan) -> Iterator[Finding]:
    if args.mode != "graph":
        message = f"mode is {args.mode}, and this model runs only as a graph"
        yield error("option-invalid", message, "mode: graph")
    if args.enable_chunked_prefill and not plan.target.options.chunked_prefill:
        message = "this host's AutoDeploy ignores enable_chunked_prefill"
        yield warning("prompt-limit", message, "raise max_num_tokens, or use --backend pytorch")


def _size_the_cache(given: Json, args: Any) -> None:
    """Sets a default for `free_mem_ratio`, an option that only early hosts have."""
    if "free_mem_ratio" in LlmArgs.model_fields and _chosen(given, args, "free_mem_ratio") is None:
        ratio = min(args.kv_cache_config.free_gpu_memory_fraction or 1, _LARGEST_CACHE_SHARE)
        given["free_mem_ratio"] = ratio
        message = (
            f"free_mem_ratio is {ratio}, or all requests would share a KV cache of about one step's tokens"
        )
        log([note("default-applied", message, "set free_mem_ratio to choose")])


def _configure(llm: Any, folder: Path, given: Json) -> None:
    known = {k: v for k, v in given.items() if k in LlmArgs.model_fields and k not in (*_PARALLEL, "backend")}
    args = LlmArgs(**known)
    checkpoint = cached_checkpoint(folder, args.model_kwargs)
    plan, findings = front_end.plan_here(checkpoint, Backend.AUTODEPLOY, _arguments(given, args))
    defaults = front_end.admit(plan, [*findings, *_host_findings(args, plan)])
    register_model_types()
    changes = [front_end.NO_HOSTS_REUSE, *((default.key, default.value) for default in defaults)]
    given |= front_end.changed_arguments(args, changes)
    given["max_num_tokens"] = plan.target.options.max_num_tokens
    _size_the_cache(given, args)
    given["model_kwargs"] = {**args.model_kwargs, factory.OPTIONS_KEY: front_end.options_for_workers(plan)}
    given["model_factory"] = factory.NAME
    uses_our_sampler = not plan.target.host.native and not isinstance(llm, DemoLLM)
    if uses_our_sampler:
        given |= front_end.changed_arguments(args, front_end.replaced_features(args))
    llm._qwen35 = OurModel.of(plan, args, uses_our_sampler)


def check_and_configure(original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> None:
    """Runs before the host's validation, which copies options into its transforms' settings."""
    given = kwargs | dict(zip(("model", "tokenizer"), args, strict=False))
    folder = our_folder(given)
    if folder is None:
        return original(llm, *args, **kwargs)
    given["model"] = str(folder)  # the host would take a bare folder name for a Hub id
    _configure(llm, folder, given)
    if len(args) > 2:
        return original(llm, given.pop("model"), given.pop("tokenizer"), *args[2:], **given)
    return original(llm, **given)


def refuse_long_prompt(
    original: Callable[..., Any], llm: Any, prompt_len: int, *args: Any, **kwargs: Any
) -> Any:
    """Refuses a prompt that does not fit in one step, which the host's scheduler could never place.

    The host checks this for its PyTorch backend only.
    """
    if model := our_model(llm):
        options = model.plan.target.options
        if not options.chunked_prefill and prompt_len > options.max_num_tokens:
            raise ValueError(
                f"the prompt has {prompt_len} tokens, and max_num_tokens is {options.max_num_tokens}"
            )
    return original(llm, prompt_len, *args, **kwargs)
