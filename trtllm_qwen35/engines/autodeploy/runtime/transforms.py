"""The steps that we add to AutoDeploy's pipeline, for our model only."""

from collections.abc import Callable
from typing import Any

from tensorrt_llm._torch.auto_deploy.transform.interface import BaseTransform, TransformInfo
from tensorrt_llm._torch.auto_deploy.transform.library.kvcache import InsertCachedAttention

from ....findings import first_few, refusal
from . import ops, state
from .factory import Qwen35Factory

_STATELESS = (
    "trtllm_qwen35.convolution",
    "trtllm_qwen35.delta_rule",
    "auto_deploy.torch_attention",
    "auto_deploy.torch_causal_conv1d",
    "auto_deploy.torch_gated_delta_rule",
)


class CacheConvolution(InsertCachedAttention):
    attn_descriptor = state.Convolution


class CacheDeltaRule(InsertCachedAttention):
    attn_descriptor = state.DeltaRule


class RequireCaches(BaseTransform):
    """Refuses a graph with a stateless op left in it, which silently gets all but the first token wrong."""

    def _apply(self, gm: Any, caches: Any, factory: Any, *context: Any) -> tuple[Any, Any]:
        called = {str(node.target).removesuffix(".default") for node in gm.graph.nodes}
        if left := [name for name in _STATELESS if name in called]:
            fix = "enable the insert_cached_* entries under `transforms`, or use --backend pytorch"
            raise refusal("state-uncached", f"AutoDeploy gave no cache to {first_few(left)}", fix)
        caches.qwen35_vocab_size = factory.vocab_size_padded  # The worker knows our model by this.
        return gm, TransformInfo(skipped=True, num_matches=0, is_clean=True, has_valid_shapes=True)


STEPS = {
    "qwen35_cache_convolution": CacheConvolution,
    "qwen35_cache_delta_rule": CacheDeltaRule,
    "qwen35_require_caches": RequireCaches,
}


def add_steps(original: Callable[..., Any], optimizer: Any, config: dict[str, Any]) -> Any:
    """Inserts our steps ahead of `initialize_cache`.

    Within a stage, steps run in the order of the `config` dict, and options can only append to it.
    """
    if not isinstance(optimizer.factory, Qwen35Factory):
        return original(optimizer, config)
    steps = ["qwen35_require_caches"] if ops.uses_hosts_ops() else STEPS
    ordered: dict[str, Any] = {}
    for name, settings in config.items():
        if name == "initialize_cache":
            ordered |= {step: {"stage": "cache_init"} for step in steps}
        ordered[name] = settings
    return original(optimizer, ordered)
