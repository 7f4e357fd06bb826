"""Everything of a classic host that we wrap or rely on. `check` prints this table.

Symbols are `module:attribute`, relative to the host. Each wrapper passes other models straight through.
"""

from typing import NamedTuple


class Patch(NamedTuple):
    symbol: str
    wrapper: str = ""
    """`module:function` under `backends`. Empty for one that is wrapped later, once it is in use."""
    later_hosts_only: bool = False


class BackendPatches(NamedTuple):
    patches: tuple[Patch, ...]
    overridden: tuple[str, ...]
    """What our subclasses override or call."""

    @property
    def required(self) -> list[str]:
        """Were one of these renamed, our change would be skipped without an error."""
        return [
            *self.overridden,
            *(patch.symbol for patch in self.patches if patch.wrapper and not patch.later_hosts_only),
        ]


_QWEN3_NEXT = "_torch.models.modeling_qwen3_next"
_EXECUTOR = "_torch.pyexecutor"
PYTORCH = BackendPatches(
    patches=(
        Patch("_torch.model_config:ModelConfig.from_pretrained", "pytorch.config:read_model_config"),
        Patch(
            "_torch.models.checkpoints.hf.weight_loader:HfWeightLoader.load_weights",
            "pytorch.loading:defer_reading",
        ),
        Patch(
            f"{_EXECUTOR}._util:KvCacheCreator._create_kv_cache_manager",
            "pytorch.state:create_cache",
        ),
        Patch(f"{_EXECUTOR}.model_engine:PyTorchModelEngine._prepare_tp_inputs"),
        Patch(
            f"{_EXECUTOR}.model_loader:ModelLoader._load_and_validate_config", "pytorch.config:verify_config"
        ),
        Patch(f"{_EXECUTOR}.py_executor:PyExecutor.__init__", "worker:set_up_executor"),
        Patch(f"{_EXECUTOR}.py_executor:PyExecutor._validate_request", "sampling.executor:detach_settings"),
        Patch(f"{_EXECUTOR}.py_executor:PyExecutor._event_loop_wrapper", "worker:note_death"),
        Patch("executor.base_worker:BaseWorker._enqueue_request", "worker:refuse_long_prompt"),
        Patch("executor.base_worker:AwaitResponseHelper.__call__", "worker:answer_after_death"),
        Patch("llmapi.llm:BaseLLM.generate_async", "serving.media_gate:refuse_unseen_media"),
        Patch(
            "llmapi.llm:BaseLLM.preprocess", "serving.media_gate:refuse_unseen_media", later_hosts_only=True
        ),
        Patch(
            "llmapi.llm_utils:ModelLoader._update_from_hf_quant_config", "pytorch.front_end:read_quantization"
        ),
        Patch("llmapi.llm:BaseLLM._build_model", "pytorch.front_end:check_and_configure"),
        Patch("llmapi.llm:BaseLLM._prepare_sampling_params", "sampling.front_end:prepare_sampling"),
        Patch("llmapi.tokenizer:TransformersTokenizer.from_pretrained", "llm_api:read_tokenizer"),
    ),
    overridden=(
        f"{_QWEN3_NEXT}:Qwen3NextForCausalLM",
        f"{_QWEN3_NEXT}:Qwen3NextSparseMoeBlock",
        f"{_QWEN3_NEXT}:Qwen3NextAttention.create_weights",
        f"{_QWEN3_NEXT}:Qwen3NextGatedDeltaNet.forward_extend",
        f"{_QWEN3_NEXT}:Qwen3NextGatedDeltaNet.fix_query_key_value_ordering",
        f"{_QWEN3_NEXT}:create_moe",
        f"{_EXECUTOR}.mamba_cache_manager:MambaCacheManager.get_state_indices",
        f"{_EXECUTOR}.mamba_cache_manager:MambaCacheManager.get_ssm_states",
    ),
)

SERVER = BackendPatches(
    patches=(Patch("serve.openai_server:OpenAIServer.__init__", "serving.server:add_routes"),),
    overridden=(
        "serve.openai_server:OpenAIServer._extract_metrics",
        "serve.responses_utils:get_steady_clock_now_in_seconds",
        "inputs.utils:load_video",
    ),
)

_AUTODEPLOY = "_torch.auto_deploy"
AUTODEPLOY = BackendPatches(
    patches=(
        Patch(f"{_AUTODEPLOY}.llm:LLM.__init__", "autodeploy.front_end:check_and_configure"),
        Patch(f"{_AUTODEPLOY}.llm:LLM._check_arguments", "autodeploy.front_end:refuse_long_prompt"),
        Patch(f"{_AUTODEPLOY}.llm:LLM._prepare_sampling_params", "sampling.front_end:prepare_sampling"),
        Patch(f"{_AUTODEPLOY}.llm:DemoLLM.__init__", "autodeploy.front_end:check_and_configure"),
        Patch(
            f"{_AUTODEPLOY}.shim.ad_executor:ADEngine._prepare_inputs",
            "autodeploy.one_token_prompts:prepare_inputs",
        ),
        Patch(
            f"{_AUTODEPLOY}.transform.optimizer:InferenceOptimizer._clean_config",
            "autodeploy.transforms:add_steps",
        ),
    ),
    overridden=(
        f"{_AUTODEPLOY}.models.hf:AutoModelForCausalLMFactory._load_quantization_config",
        f"{_AUTODEPLOY}.models.hf:AutoModelForCausalLMFactory.load_or_random_init",
        f"{_AUTODEPLOY}.transform.library.kvcache:InsertCachedAttention.attn_descriptor",
    ),
)

PATCHED = tuple(
    patch.symbol.replace(":", ".") for patch in (*PYTORCH.patches, *SERVER.patches, *AUTODEPLOY.patches)
)
