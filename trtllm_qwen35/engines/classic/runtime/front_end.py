"""Refuses what can't work and fills in safe defaults, in the process that makes the `LLM`."""

import copy
from collections.abc import Callable
from typing import Any

from tensorrt_llm._torch.models.checkpoints.hf.checkpoint_loader import HfCheckpointLoader
from tensorrt_llm.quantization.mode import QuantAlgo

from ....checkpoint import cached_checkpoint
from ....checkpoint.config import qwen3_5_folder
from ....checkpoint.files import find_folder, is_hub_id
from ....hosts.options.arguments import Arguments
from ....hosts.options.values import KV, Backend
from ....layers.tower import tower_class
from ....planning.plan import Plan
from ...trtllm.defaults import Default
from ...trtllm.drafting import Drafting, captured_layers, drafting, eagle3_draft
from ...trtllm.runtime import front_end
from ...trtllm.runtime.llm_api import OurModel, require_tokenizer
from .config import ConfigLoader
from .reuse.cached_tokens import pass_on_cached_tokens


def read_quantization(original: Callable[..., Any], loader: Any) -> Any:
    """Skips the host's reader, which rejects several of ModelOpt's labels and is only informational."""
    if loader.llm_args.backend != "pytorch" or not qwen3_5_folder(loader._model_dir):
        return original(loader)
    return False


def forget_unset_flags(original: Callable[..., Any], from_flags: Any, *args: Any, **kwargs: Any) -> Any:
    """`trtllm-serve` passes False for a flag that was not given, which would look like the user's choice."""
    if from_flags.get("enable_chunked_prefill") is False:
        from_flags = {name: value for name, value in from_flags.items() if name != "enable_chunked_prefill"}
    return original(from_flags, *args, **kwargs)


def _takes_our_loader(args: Any) -> bool:
    """Without our checkpoint loader, workers lack our options and reuse no prefixes."""
    return args.checkpoint_loader is None and args.checkpoint_format == "HF"


def _configure(args: Any, plan: Plan, defaults: list[Default]) -> None:
    changes = [*((default.key, default.value) for default in defaults), *front_end.replaced_features(args)]
    changes.append(front_end.NO_HOSTS_REUSE)
    changes.append(((KV, "dtype"), "fp8" if plan.fp8_kv_cache else "auto"))
    changes.append(((KV, "mamba_ssm_cache_dtype"), plan.state.dtype))
    for name, value in front_end.changed_arguments(args, changes).items():
        setattr(args, name, value)
    args.quant_config.kv_cache_quant_algo = QuantAlgo.FP8 if plan.fp8_kv_cache else None
    if getattr(args, "build_config", None) is not None:  # 1.2.0rc1 prefers this copy
        args.build_config = copy.deepcopy(args.build_config)
        args.build_config.max_batch_size = args.max_batch_size
    if _takes_our_loader(args):
        args.checkpoint_loader = HfCheckpointLoader(
            config_loader=ConfigLoader(plan.dtype, front_end.options_for_workers(plan))
        )


def check_and_configure(original: Callable[..., Any], llm: Any) -> None:
    """Runs once the checkpoint is on this machine, and before any worker reads a weight."""
    args = llm.args
    if qwen3_5_folder(args.model):
        download_draft(args)
    original(llm)
    folder = qwen3_5_folder(llm._hf_model_dir) if args.backend == "pytorch" else None
    if folder is None:
        return
    download_draft(args)  # The first call skips a model that has only now been downloaded.
    checkpoint = cached_checkpoint(folder, getattr(args, "model_kwargs", None))
    arguments = Arguments(args, {} if _takes_our_loader(args) else dict([front_end.NO_HOSTS_REUSE]))
    plan, findings = front_end.plan_here(checkpoint, Backend.PYTORCH, arguments)
    defaults = front_end.admit(plan, findings)
    if plan.loads_vision:
        tower_class()
    require_tokenizer(args, plan)
    llm._qwen35 = OurModel.of(plan, args)
    _configure(args, plan, defaults)
    _configure_speculation(args, plan)
    if plan.reuses_prefixes:
        pass_on_cached_tokens()


def download_draft(args: Any) -> None:
    """Host fault: 1.2.0rc1 keeps a second copy of the draft's name, and takes it only as a folder."""
    source = getattr(args, "_speculative_model", None)
    if source and is_hub_id(source):
        folder = args._speculative_model = str(find_folder(source))
        args.speculative_config = args.speculative_config.model_copy(update={"speculative_model_dir": folder})


def _configure_speculation(args: Any, plan: Plan) -> None:
    method, config = drafting(plan), args.speculative_config
    if method not in (Drafting.MTP, Drafting.EAGLE3):
        return
    changes: dict[str, Any] = {"max_total_draft_tokens": config.max_draft_len}
    # With this off, the host would log that it falls back to greedy decoding.
    changes["allow_advanced_sampling"] = True
    draft = eagle3_draft(plan)
    if draft and (layers := captured_layers(plan, draft)):  # the host ignores the draft's own list
        changes["eagle3_layers_to_capture"] = set(layers)
    known = {name: value for name, value in changes.items() if name in type(config).model_fields}
    args.speculative_config = config.model_copy(update=known)
    # From 1.3.0rc4 the host would build a second hybrid cache.
    if hasattr(config, "_allow_separate_draft_kv_cache"):
        args.speculative_config._allow_separate_draft_kv_cache = False
    vars(args.speculative_config).pop("num_capture_layers", None)  # a cached property
