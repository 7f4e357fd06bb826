# Qwen3_5ForConditionalGeneration for TensorRT-LLM 1.4.0rc1, pytorch backend, its own Qwen3.5, on 1 x RTX 5090 (31.8 GiB).
# Save this as opts.yaml, and run:
#
#   trtllm-serve CKPT --backend pytorch --extra_llm_api_options opts.yaml

max_batch_size: 256                   # each reserves 23.8 KiB of state
max_seq_len: 4096                     # each token takes 256 bytes of KV cache
max_num_tokens: 2048                  # in one step
enable_chunked_prefill: true          # or prompts longer than max_num_tokens are rejected
kv_cache_config:
  free_gpu_memory_fraction: 0.9
  mamba_ssm_cache_dtype: bfloat16     # Qwen's configs name float32, which is twice bfloat16
  enable_block_reuse: true            # works only on hosts that snapshot recurrent state
  mamba_state_config:
    periodic_snapshot_interval: 256   # the shortest prefix that is reused
speculative_config:                   # multiplies the recurrent state by 5
  decoding_type: MTP
  max_draft_len: 3
