"""The keys of the host's argument classes, read from 1.2.0rc1, 1.3.0rc6 and 1.4.0rc2."""

from ...hosts.options.values import Backend

_TOP = """
    allreduce_strategy attention_dp_config attn_backend backend batch_wait_max_tokens_ratio
    batch_wait_timeout_iters batch_wait_timeout_ms batched_logits_processor build_config
    cache_transceiver_config checkpoint_format checkpoint_loader context_parallel_size cp_config
    cuda_graph_config custom_tokenizer decoding_config disable_flashinfer_sampling disable_overlap_scheduler
    dtype enable_attention_dp enable_autotuner enable_chunked_prefill enable_iter_perf_stats
    enable_iter_req_stats enable_layerwise_nvtx_marker enable_lm_head_tp_in_adp enable_lora
    enable_min_latency enable_sleep env_overrides fail_fast_on_attention_window_too_large
    force_dynamic_quantization garbage_collection_gen0_threshold gather_generation_logits gpus_per_node
    guided_decoding_backend iter_stats_max_iterations kv_cache_config kv_connector_config
    layer_wise_benchmarks_config load_format lora_config max_batch_size max_beam_width max_input_len
    max_num_tokens max_seq_len max_stats_len mm_encoder_only model model_kwargs moe_cluster_parallel_size
    moe_config moe_expert_parallel_size moe_tensor_parallel_size mpi_session num_postprocess_workers
    nvfp4_gemm_config orchestrator_type otlp_traces_endpoint peft_cache_config perf_metrics_max_requests
    pipeline_parallel_size postprocess_tokenizer_dir pp_partition print_iter_log ray_placement_config
    ray_worker_extension_cls reasoning_parser request_stats_max_iterations return_perf_metrics revision
    sampler_force_async_worker sampler_type scheduler_config skip_tokenizer_init sparse_attention_config
    speculative_config stream_interval tensor_parallel_size tokenizer tokenizer_mode tokenizer_revision
    torch_compile_config trust_remote_code use_cute_dsl_blockscaling_bmm use_cute_dsl_blockscaling_mm
"""
_AUTODEPLOY = """
    attn_page_size checkpoint_device compile_backend cuda_graph_batch_sizes device draft_checkpoint_loader
    free_mem_ratio kv_cache_dtype mla_backend mode model_factory runtime sharding_dims simple_shard_only
    skip_loading_weights speculative_model_kwargs tokenizer_kwargs transforms use_sharding_from_factory
    visualize world_size yaml_configs yaml_default yaml_extra
"""
_NATIVE = """
    allow_request_chat_template bounded_replay_on_generation checkpoint_io_policy disable_mm_encoder
    disagg_cluster dwdp_config enable_early_first_token_response enable_encoder_decoder_mixed_cuda_graph
    enable_energy_metrics enable_in_graph_sampling enable_locality_domains enable_low_latency_host_dispatch
    enable_mla_skip_correction enable_resource_governor enable_return_routed_experts
    enable_speculative_beam_history_d2h enable_tokenization_cache encode_only encoder_cuda_graph_config
    encoder_max_batch_size encoder_max_num_tokens generation_config gms_config hf_revision
    internal_request_auth_key iter_perf_stats_interval kv_cache_compression_config lm_head_output_dtype
    mla_skip_correction_threshold modeling_v2 multimodal_config mx_config num_serve_frontends
    per_request_spec_decode_stats perf_metrics_output_dir post_processor_hook prefill_capture_num_tokens
    prefill_cuda_graph_backend prometheus_metrics_config ray_worker_nsight_options reorder_policy_config
    sleep_config telemetry_config use_cute_dsl_bf16_bmm use_cute_dsl_bf16_gemm use_fine_grained_sync
"""
_KV_CACHE = """
    attention_dp_events_gather_period_ms copy_on_partial_reuse cross_kv_cache_fraction dtype
    enable_block_reuse enable_partial_reuse event_buffer_max_size free_gpu_memory_fraction host_cache_size
    mamba_ssm_cache_dtype max_attention_window max_gpu_total_bytes max_tokens max_util_for_resume
    onboard_blocks secondary_offload_min_priority sink_token_length tokens_per_block use_kv_cache_manager_v2
    use_uvm
"""
_NATIVE_KV_CACHE = """
    avg_seq_len block_reuse_config block_reuse_policy cold_tier_offload_min_priority disk_cache_path
    disk_cache_size disk_prefetch_num_reqs enable_kv_pool_rebalance enable_swa_scratch_reuse
    fp8_context_mla_kv_len_cap iteration_stats_interval kv_cache_event_hash_algo kv_events_config
    kv_pool_rebalance_check_interval kv_pool_rebalance_config kv_pool_rebalance_cooldown_secs
    kv_pool_rebalance_min_sampled_kv_caches kv_pool_rebalance_moving_average_decay
    kv_pool_rebalance_ratio_threshold kv_pool_rebalance_target_ratio_update_interval mamba_ssm_philox_rounds
    mamba_ssm_stochastic_rounding mamba_state_cache_interval mamba_state_config mixed_precision_first_n
    mixed_precision_last_n pool_ratio
"""
_GRAPHS = "batch_sizes enable_padding max_batch_size"
_MOE = "backend disable_finalize_fusion load_balancer max_num_tokens use_low_precision_moe_combine"
_SPECULATION = """
    acceptance_length_threshold acceptance_window allow_advanced_sampling begin_thinking_phase_token
    BEGIN_THINKING_PHASE_TOKEN decoding_type draft_len_schedule dynamic_tree_max_topK eagle3_layers_to_capture
    eagle3_model_arch eagle3_one_model eagle_choices end_thinking_phase_token END_THINKING_PHASE_TOKEN
    file_prefix greedy_sampling is_keep_all is_public_pool is_use_oldest load_format max_concurrency
    max_draft_len max_matching_ngram_size max_non_leaves_per_layer max_total_draft_tokens mtp_eagle_one_model
    num_eagle_layers num_nextn_predict_layers num_nextn_predict_layers_from_model_config output_directory
    posterior_threshold relaxed_delta relaxed_topk speculative_model speculative_model_dir use_dynamic_tree
    use_mtp_vanilla use_relaxed_acceptance_for_thinking write_interval
"""
_BY_SECTION = {
    "speculative_config": (
        _SPECULATION,
        "advanced_sampling_mode enable_penalty mask_token_id target_layer_ids",
    ),
    "nvfp4_gemm_config": ("allowed_backends", ""),
    "": (_TOP, _NATIVE),
    "kv_cache_config": (_KV_CACHE, _NATIVE_KV_CACHE),
    "cuda_graph_config": (_GRAPHS, "max_num_token max_seq_len mode num_tokens seq_lens"),
    "moe_config": (_MOE, ""),
}
SECTIONS = tuple(filter(None, _BY_SECTION))


def keys_of(section: str, backend: Backend, *, native: bool) -> set[str]:
    """Returns the keys of a section ("" for the top level) on classic releases, or with `native` on any."""
    classic, later = _BY_SECTION[section]
    extra = _AUTODEPLOY if backend is Backend.AUTODEPLOY and not section else ""
    return {*classic.split(), *extra.split(), *(later.split() if native else ())}
