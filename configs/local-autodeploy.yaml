# Qwen3_5ForConditionalGeneration for TensorRT-LLM 1.2.1, _autodeploy backend, this package's Qwen3.5.
# The weights take 10.2 GiB a GPU. Memory is computed, not measured.
# Save this as opts.yaml, and run:
#
#   trtllm-serve CKPT --backend _autodeploy --extra_llm_api_options opts.yaml
#
# note[not-checked]: no GPU was found, so memory and kernels were not checked
#   fix: name one: --gpu rtx5090
# note[not-checked]: only JSON files and headers were read: scales and weights are assumed to be sound

max_batch_size: 16                    # each reserves 49.1 MiB of state
max_seq_len: 32768                    # each token takes 32.0 KiB of bfloat16 KV cache
max_num_tokens: 2048                  # in one step; more would delay running replies
enable_chunked_prefill: true          # or prompts longer than max_num_tokens are rejected
kv_cache_config:
  free_gpu_memory_fraction: 0.8       # the rest is for activations
  mamba_ssm_cache_dtype: float32      # a 16-bit state takes half, and drifts in long replies
  enable_block_reuse: false           # this host keeps no recurrent state for cached blocks
