# Qwen3_5MoeForConditionalGeneration for TensorRT-LLM 1.4.0rc1, pytorch backend, its own Qwen3.5, on 1 x RTX 5090 (31.8 GiB), tuned for latency.
# The weights take 21.8 GiB a GPU. Memory is computed, not measured.
# An upper bound from memory bandwidth is 3,067 tokens a second for one user,
# and 8,944 in all with a full batch, if every draft is accepted.
# Save this as opts.yaml, and run:
#
#   trtllm-qwen35 serve nvidia/Qwen3.6-35B-A3B-NVFP4 --backend pytorch --extra_llm_api_options opts.yaml --reasoning_parser nano-v3 --tool_parser qwen3_coder
#
# note[not-checked]: only JSON files and headers were read: scales and weights are assumed to be sound

max_batch_size: 8                     # each reserves 78.5 MiB of state; few users, so that each is fast
max_seq_len: 131072                   # each token takes 37.4 KiB of bfloat16 KV cache
max_num_tokens: 2048                  # in one step; more would delay running replies
enable_chunked_prefill: true          # or prompts longer than max_num_tokens are rejected
cuda_graph_config:
  max_batch_size: 8                   # so that a full batch runs as a graph too
  enable_padding: true                # sizes between two graphs run as one
guided_decoding_backend: xgrammar     # or JSON schemas are ignored
generation_config: auto               # or generation_config.json is ignored
kv_cache_config:
  free_gpu_memory_fraction: 0.9       # the rest is for activations
  mamba_ssm_cache_dtype: float32      # a 16-bit state takes half, and drifts in long replies
  enable_block_reuse: true            # a conversation's next turn reads only what is new
  mamba_state_config:
    periodic_snapshot_interval: 4096  # more snapshots would take more memory than keys and values do
speculative_config:                   # its buffers are counted in the state above
  decoding_type: MTP                  # the same replies in fewer steps; on a long context the host's attention may make them slower, so measure
  max_draft_len: 3                    # draft tokens a step
  enable_penalty: true                # or requests with a penalty are refused
