# Qwen3_5MoeForConditionalGeneration for TensorRT-LLM 1.2.1, pytorch backend, this package's Qwen3.5, on 1 x B200 (178.0 GiB), tuned for throughput.
# The weights take 72.2 GiB a GPU. Memory is computed, not measured.
# An upper bound from memory bandwidth is 617 tokens a second for one user,
# and 10,831 in all with a full batch.
# Save this as opts.yaml, and run:
#
#   trtllm-serve nvidia/Qwen3.5-122B-A10B-NVFP4 --backend pytorch --extra_llm_api_options opts.yaml
#
# note[not-checked]: only JSON files and headers were read: scales and weights are assumed to be sound

max_batch_size: 128                   # each reserves 146.5 MiB of state
max_seq_len: 262144                   # each token takes 12.0 KiB of FP8 KV cache; RoPE serves no more
max_num_tokens: 8192                  # in one step; more would delay running replies
enable_chunked_prefill: true          # or prompts longer than max_num_tokens are rejected
moe_config:
  max_num_tokens: 8192                # the experts take a whole step at once
cuda_graph_config:
  max_batch_size: 128                 # so that a full batch runs as a graph too
  enable_padding: true                # sizes between two graphs run as one
stream_interval: 10                   # tokens a streamed event, which spares the CPU
kv_cache_config:
  free_gpu_memory_fraction: 0.9       # the rest is for activations
  mamba_ssm_cache_dtype: float32      # a 16-bit state takes half, and drifts in long replies
  enable_block_reuse: true            # a conversation's next turn reads only what is new
