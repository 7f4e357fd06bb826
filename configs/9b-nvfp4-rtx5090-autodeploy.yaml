# Qwen3_5ForConditionalGeneration for TensorRT-LLM 1.2.1, _autodeploy backend, this package's Qwen3.5, on 1 x RTX 5090 (31.8 GiB).
# The weights take 10.2 GiB a GPU. Memory is computed, not measured.
# An upper bound from memory bandwidth is 200 tokens a second for one user,
# and 14,778 in all with a full batch.
# Save this as opts.yaml, and run:
#
#   trtllm-serve CKPT --backend _autodeploy --extra_llm_api_options opts.yaml
#
# note[not-checked]: only JSON files and headers were read: scales and weights are assumed to be sound

max_batch_size: 128                   # each reserves 49.1 MiB of state
max_seq_len: 262144                   # each token takes 32.0 KiB of bfloat16 KV cache; RoPE serves no more
max_num_tokens: 2048                  # in one step; more would delay running replies
enable_chunked_prefill: true          # or prompts longer than max_num_tokens are rejected
kv_cache_config:
  free_gpu_memory_fraction: 0.8       # the rest is for activations
  mamba_ssm_cache_dtype: float32      # a 16-bit state takes half, and drifts in long replies
  enable_block_reuse: false           # this host keeps no recurrent state for cached blocks
