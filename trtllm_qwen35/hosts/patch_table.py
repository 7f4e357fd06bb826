"""Everything of the host that we change or override. `patching` applies only what is listed here.

A symbol is `module:attribute`, relative to the host. Each wrapper passes other models straight through.
"""

from enum import Enum
from typing import NamedTuple


class Scope(Enum):
    PROCESS = "process"
    CALL = "one call"
    """The patch lasts while our model or its cache is built, or for one call of the host's."""
    INSTANCE = "instance"
    """The patch is on an object that serves our model, and its class stays as it is."""
    SUBCLASS = "subclass"
    """Our subclass overrides the symbol, and would be passed over if the host renamed it."""


class Patch(NamedTuple):
    symbol: str
    scope: Scope
    reason: str
    wrapper: str = ""
    """`module:function` under `engines`, for a patch that is applied when the host is imported."""
    since: str = "0.0"
    """An earlier release may lack the symbol, and then does not need the patch."""

    @property
    def name(self) -> str:
        return self.symbol.partition(":")[2]


def _process(symbol: str, wrapper: str, reason: str, since: str = "0.0") -> Patch:
    return Patch(symbol, Scope.PROCESS, reason, wrapper, since)


_LLM, _EXECUTOR = "llmapi.llm:BaseLLM", "_torch.pyexecutor.py_executor:PyExecutor"
_MODEL, _CACHE = "_torch.models.modeling_qwen3_next", "_torch.pyexecutor.mamba_cache_manager"
_AUTODEPLOY, _SAMPLER = "_torch.auto_deploy", "_torch.pyexecutor.sampler:Sampler"
_CLASSIC, _SHARED, _GRAPH = "classic.runtime", "trtllm.runtime", "autodeploy.runtime"

# fmt: off
PYTORCH = (
    _process("_torch.model_config:ModelConfig.from_pretrained", f"{_CLASSIC}.config:read_model_config",
             "it can't read several of ModelOpt's formats"),
    _process("_torch.models.checkpoints.hf.weight_loader:HfWeightLoader.load_weights",
             f"{_CLASSIC}.loading:defer_reading", "we read each tensor once, from its shard"),
    _process("_torch.pyexecutor._util:KvCacheCreator._create_kv_cache_manager",
             f"{_CLASSIC}.cache:create_cache", "the cache gets its RecurrentState"),
    _process("_torch.pyexecutor._util:KvCacheCreator._get_kv_size_per_token",
             f"{_CLASSIC}.cache:true_kv_bytes", "it counts too few bytes for a token"),
    _process("_torch.pyexecutor.model_loader:ModelLoader._load_and_validate_config",
             f"{_CLASSIC}.config:verify_config", "kernels are checked before the model is built"),
    _process(f"{_EXECUTOR}.__init__", f"{_SHARED}.worker:set_up_executor", "the worker gets our sampler"),
    _process(f"{_EXECUTOR}.start_worker", f"{_CLASSIC}.cache:guard_admission",
             "with reuse its scheduler can stall, or admit too much"),
    _process(f"{_EXECUTOR}._validate_request", f"{_SHARED}.sampling.executor:detach_settings",
             "a request's settings reach our sampler"),
    _process(f"{_EXECUTOR}._event_loop_wrapper", f"{_SHARED}.worker:note_death", "a dead loop is noticed"),
    _process("executor.base_worker:BaseWorker._enqueue_request", f"{_SHARED}.worker:refuse_long_prompt",
             "a prompt that the KV cache can't hold is refused"),
    _process("executor.base_worker:AwaitResponseHelper.__call__", f"{_SHARED}.worker:answer_after_death",
             "requests fail once the loop has died"),
    _process(f"{_LLM}.generate_async", f"{_SHARED}.serving.media_gate:refuse_unseen_media",
             "it would answer as if it saw the images"),
    _process(f"{_LLM}.preprocess", f"{_SHARED}.serving.media_gate:refuse_unseen_media",
             "it would answer as if it saw the images", since="1.3.0rc5"),
    _process("llmapi.llm_utils:ModelLoader._update_from_hf_quant_config",
             f"{_CLASSIC}.front_end:read_quantization", "it rejects several of ModelOpt's labels"),
    _process("llmapi.llm_utils:update_llm_args_with_extra_dict", f"{_CLASSIC}.front_end:forget_unset_flags",
             "trtllm-serve passes a flag that nobody gave"),
    _process(f"{_LLM}._build_model", f"{_CLASSIC}.front_end:check_and_configure",
             "the deployment is checked, and gets safe defaults"),
    _process(f"{_LLM}._prepare_sampling_params", f"{_SHARED}.sampling.front_end:prepare_sampling",
             "its sampler ignores penalties, min_p and seeds"),
    _process("llmapi.tokenizer:TransformersTokenizer.from_pretrained", f"{_SHARED}.llm_api:read_tokenizer",
             "Transformers 4 can't load a tokenizer that 5 saved"),
    Patch(f"{_LLM}.__init__", Scope.PROCESS, "Qwen3.5 is refused if the other patches failed"),
    Patch("_torch.pyexecutor.model_engine:PyTorchModelEngine._prepare_tp_inputs", Scope.PROCESS,
          "vision and speculation prepare for each step"),
    Patch("executor.result:GenerationResultBase._handle_response", Scope.PROCESS,
          "1.2.0rc1 reports no cached tokens"),
    Patch("_torch.pyexecutor.resource_manager:KVCacheManagerCpp", Scope.CALL,
          "blocks are reused only together with a snapshot"),
    Patch(f"{_CACHE}:MambaHybridCacheManager.prepare_resources", Scope.INSTANCE, "snapshots are taken here"),
    Patch("_torch.pyexecutor.scheduler:SimpleScheduler.schedule_request", Scope.INSTANCE,
          "started prompts go first, and new ones must fit without reuse"),
    *(Patch(f"{_MODEL}:{name}", Scope.CALL, "the decoder layers take no block classes") for name in (
        "ALL_DECODER_LAYER_TYPES", "Qwen3NextAttention", "Qwen3NextGatedDeltaNet", "Qwen3NextSparseMoeBlock",
        "create_moe")),
    Patch("_torch.models.modeling_speculative:get_draft_model", Scope.CALL, "it lacks Qwen3.5's MTP head"),
    Patch(f"{_CACHE}:MambaCacheManager.__init__", Scope.CALL, "replay needs no state for each draft token"),
    Patch("_torch.pyexecutor.resource_manager:KVCacheManager.__init__", Scope.CALL,
          "the draft gets a KV layer with its own heads"),
    Patch("_torch.speculative.utils:get_num_spec_layers", Scope.CALL, "MTP gets unused KV layers"),
    Patch("_torch.attention_backend.trtllm:get_sm_version", Scope.CALL, "it turns drafts off on SM120"),
    Patch(f"{_CACHE}:MambaCacheManager.reorder_state_indices_when_padding_requests", Scope.INSTANCE,
          "padding rows take other requests' slots", since="1.3.0rc3"),
    Patch(f"{_CACHE}:MambaHybridCacheManager.update_mamba_states", Scope.INSTANCE,
          "replay commits in its place", since="1.3.0rc3"),
    Patch(f"{_CACHE}:MambaHybridCacheManager.update_resources", Scope.INSTANCE, "n-gram commits here"),
    Patch("_torch.speculative.mtp:MTPWorker.forward", Scope.INSTANCE, "the attention's mode is restored"),
    Patch("_torch.speculative.mtp:MTPWorker.sample_and_accept_draft_tokens", Scope.INSTANCE,
          "our sampler accepts the drafts, EAGLE3's too"),
    Patch(f"{_SAMPLER}.sample_async", Scope.INSTANCE, "our sampler runs first"),
    Patch(f"{_SAMPLER}.update_requests", Scope.INSTANCE, "replies get their log-probabilities"),
    *(Patch(f"{_MODEL}:{name}", Scope.SUBCLASS, "Qwen3.5 differs, or meets a fault") for name in (
        "Qwen3NextForCausalLM", "Qwen3NextAttention.create_weights", "Qwen3NextAttention.apply_rope",
        "Qwen3NextAttention.forward_impl", "Qwen3NextSparseMoeBlock.forward",
        "Qwen3NextGatedDeltaNet.forward_extend",
        "Qwen3NextGatedDeltaNet.forward_decode", "Qwen3NextGatedDeltaNet.fix_query_key_value_ordering")),
)
SERVER = (
    _process("serve.openai_server:OpenAIServer.__init__", f"{_SHARED}.serving.server:add_routes",
             "our routes replace its generating ones"),
)
AUTODEPLOY = (
    *(_process(f"{_AUTODEPLOY}.llm:{name}.__init__", f"{_GRAPH}.front_end:check_and_configure",
               "the deployment is checked, and gets our model") for name in ("LLM", "DemoLLM")),
    _process(f"{_AUTODEPLOY}.llm:LLM._check_arguments", f"{_GRAPH}.front_end:refuse_long_prompt",
             "its scheduler can't place a prompt that is longer than a step"),
    _process(f"{_AUTODEPLOY}.llm:LLM._prepare_sampling_params",
             f"{_SHARED}.sampling.front_end:prepare_sampling", "its sampler ignores penalties and seeds"),
    _process(f"{_AUTODEPLOY}.shim.ad_executor:ADEngine._prepare_inputs",
             f"{_GRAPH}.one_token_prompts:prepare_inputs", "it takes a one-token prompt for a decode"),
    _process(f"{_AUTODEPLOY}.transform.optimizer:InferenceOptimizer._clean_config",
             f"{_GRAPH}.transforms:add_steps", "our ops get their caches"),
    *(Patch(f"{_AUTODEPLOY}.{symbol}", Scope.SUBCLASS, "our plan loads and caches") for symbol in (
        "models.hf:AutoModelForCausalLMFactory._load_quantization_config",
        "models.hf:AutoModelForCausalLMFactory.load_or_random_init",
        "transform.library.kvcache:InsertCachedAttention.attn_descriptor")),
)
NATIVE = (
    _process(f"{_LLM}.__init__", "native.runtime:build_with_advice", "we say what it would misread"),
    _process(f"{_LLM}._prepare_sampling_params", "native.runtime:with_whole_bias",
             "a short logit_bias ends its server"),
)
# fmt: on
BY_NAME = {patch.name: patch for patch in (*PYTORCH, *SERVER, *AUTODEPLOY)}
