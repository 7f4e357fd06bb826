# Qwen3_5ForConditionalGeneration for TensorRT-LLM 1.2.1, pytorch backend, this package's Qwen3.5, on 1 x RTX 5090 (31.8 GiB), tuned for latency.
# The weights take 19.6 GiB a GPU. Memory is computed, not measured.
# An upper bound from memory bandwidth is 403 tokens a second for one user,
# and 3,035 in all with a full batch, if every draft is accepted.
# Save this as opts.yaml, and run:
#
#   trtllm-serve nvidia/Qwen3.6-27B-NVFP4 --backend pytorch --extra_llm_api_options opts.yaml
#
# note[not-checked]: only JSON files and headers were read: scales and weights are assumed to be sound

max_batch_size: 8                     # each reserves 153.6 MiB of state; few users, so that each is fast
max_seq_len: 65536                    # each token takes 68.0 KiB of bfloat16 KV cache
max_num_tokens: 2048                  # in one step; more would delay running replies
enable_chunked_prefill: true          # or prompts longer than max_num_tokens are rejected
cuda_graph_config:
  max_batch_size: 8                   # so that a full batch runs as a graph too
  enable_padding: true                # sizes between two graphs run as one
kv_cache_config:
  free_gpu_memory_fraction: 0.9       # the rest is for activations
  mamba_ssm_cache_dtype: float32      # a 16-bit state takes half, and drifts in long replies
  enable_block_reuse: true            # a conversation's next turn reads only what is new
speculative_config:                   # its buffers are counted in the state above
  decoding_type: MTP                  # the same replies in fewer steps; on a long context the host's attention may make them slower, so measure
  num_nextn_predict_layers: 3         # draft tokens a step
