"""On a host with its own Qwen3.5 we leave the model alone, and say when it would not load a checkpoint."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...checkpoint import read_checkpoint
from ...checkpoint.config import qwen3_5_folder
from ...checks import check_plan
from ...findings import Qwen35Error, Severity, log, logger, stop_on_errors
from ...hosts.options.arguments import Arguments
from ...hosts.options.values import Backend
from ..trtllm.runtime.front_end import plan_here
from ..trtllm.runtime.llm_api import pad_bias
from .checks.kernels import kv_cache


def _advise(llm: Any, model: object, arguments: dict[str, Any]) -> bool:
    """Whether the checkpoint is here to be looked at.

    A host may know more than we do, so findings are only logged. The exception is a KV cache that
    its attention can't read, with which it would start and answer wrongly.
    """
    try:
        if (folder := qwen3_5_folder(model, arguments.get("revision"))) is None:
            return False
        checkpoint = read_checkpoint(folder, arguments.get("model_kwargs"))
        llm.qwen35_vocab_size = checkpoint.config.vocab_size
        plan, _ = plan_here(checkpoint, Backend.PYTORCH, Arguments(arguments))
        refusals, findings = list(kv_cache(plan)), check_plan(plan)
    except Qwen35Error as refused:
        log(refused.findings)
        return True
    except Exception:
        logger.debug("could not check %s", model, exc_info=True)
        return True
    stop_on_errors(refusals, force=plan.target.switches.force)
    log(replace(finding, forceable=False) for finding in findings if finding.severity is not Severity.NOTE)
    return True


def build_with_advice(original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> Any:
    model = args[0] if args else kwargs.get("model")
    done = kwargs.get("backend") not in (None, "pytorch") or _advise(llm, model, kwargs)
    try:
        return original(llm, *args, **kwargs)
    finally:
        if not done:  # a Hub id, which the host has downloaded by now
            _advise(llm, model, kwargs)


def with_whole_bias(original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> Any:
    """Early native hosts end on a short `logit_bias` as classic ones do. Later ones pass a whole one."""
    params = original(llm, *args, **kwargs)
    if vocab_size := getattr(llm, "qwen35_vocab_size", None):
        pad_bias(params, vocab_size)
    return params
