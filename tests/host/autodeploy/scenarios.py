"""What AutoDeploy's tests run inside a host process."""

import contextlib
import os
import re
from unittest import mock

from tests.host.scenarios import HUMMING, SMALL, batch_errors

# These trace their patterns at every build, which is most of its time. Tests with `whole=True` run them.
_MATCHERS = (
    "match_repeat_kv",
    "match_eager_attention",
    "match_grouped_attention",
    "match_attention_layout",
    "match_rope_pattern",
    "fuse_fp8_linear",
    "fuse_nvfp4_linear",
    "fuse_allreduce_residual_rmsnorm",
    "fuse_rmsnorm",
)
QUICK = {name: {"enabled": False} for name in _MATCHERS}


def without_cache_sizing():
    """Sizing runs a whole step of `max_num_tokens`. Hosts differ in the option that sets the share."""
    from tensorrt_llm._torch.auto_deploy.llm_args import LlmArgs

    if "free_mem_ratio" in LlmArgs.model_fields:
        return {"free_mem_ratio": 0.0}
    return {"kv_cache_config": {"free_gpu_memory_fraction": 0.0}}


def _options(whole, options):
    options = {"dtype": "float32", **SMALL, "max_num_tokens": 1024, **options}
    options["transforms"] = ({} if whole else QUICK) | options.get("transforms", {})
    return {name: value for name, value in options.items() if value is not None}


@contextlib.contextmanager
def loaded(folder, env=None, rig=None, whole=False, **options):
    """An engine in float32, unless `dtype` says otherwise. None leaves an option unset."""
    from tests.host.rig import configured
    from tests.host.rig.autodeploy import AutoDeployEngine

    with mock.patch.dict(os.environ, env or {}), configured(**rig or {}):
        engine = AutoDeployEngine.load(folder, **_options(whole, without_cache_sizing() | options))
        try:
            yield engine
        finally:
            engine.llm.shutdown()


def serving(folder, **options):
    """An `LLM` with the host's own serving loop, for a `with` statement."""
    from tensorrt_llm._torch.auto_deploy import LLM

    return LLM(model=str(folder), **_options(False, options))


def start(folder, **options):
    with loaded(folder, **options):
        pass


def called_ops(engine):
    graph = getattr(engine.model, "_orig_mod", engine.model).graph
    return {str(node.target).removesuffix(".default") for node in graph.nodes if node.op == "call_function"}


def weight_dtypes(engine):
    """Of each weight matrix, by its module's own name."""
    found = {}
    for name, parameter in engine.model.named_parameters():
        name, packed = re.subn(r"\.(packed|gate_up|down)\.weight$", ".weight", name)
        *_, module, leaf = name.split(".")
        if leaf in ("weight", "down") and parameter.dim() > 1:
            found.setdefault(module, set()).add(HUMMING if packed else parameter.dtype)
    return {name: dtypes.pop() if len(dtypes) == 1 else dtypes for name, dtypes in found.items()}


def examined(folder, ids, logits, **options):
    with loaded(folder, **options) as engine:
        errors = batch_errors(engine, ids, logits)
        return errors, weight_dtypes(engine), called_ops(engine)
