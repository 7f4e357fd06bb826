# Qwen3_5ForConditionalGeneration for TensorRT-LLM 1.2.1, pytorch backend, this package's Qwen3.5, on 1 x RTX 5080 (15.9 GiB).
# The weights take 10.2 GiB a GPU. Memory is computed, not measured.
# An upper bound from memory bandwidth is 107 tokens a second for one user,
# and 1,575 in all with a full batch.
# Save this as opts.yaml, and run:
#
#   trtllm-serve CKPT --backend pytorch --extra_llm_api_options opts.yaml
#
# note[not-checked]: only JSON files and headers were read: scales and weights are assumed to be sound

max_batch_size: 16                    # each reserves 49.1 MiB of state
max_seq_len: 65536                    # each token takes 32.0 KiB of bfloat16 KV cache
max_num_tokens: 2048                  # in one step; more would delay running replies
enable_chunked_prefill: true          # or prompts longer than max_num_tokens are rejected
kv_cache_config:
  free_gpu_memory_fraction: 0.9       # the rest is for activations
  mamba_ssm_cache_dtype: float32      # a 16-bit state takes half, and drifts in long replies
  enable_block_reuse: true            # a conversation's next turn reads only what is new
