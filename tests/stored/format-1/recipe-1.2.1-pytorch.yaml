# Qwen3_5ForConditionalGeneration for TensorRT-LLM 1.2.1, pytorch backend, this package's Qwen3.5, on 1 x RTX 5090 (31.8 GiB).
# Save this as opts.yaml, and run:
#
#   trtllm-serve CKPT --backend pytorch --extra_llm_api_options opts.yaml
#
# warning[dequantized]: dequantized to bfloat16, from 6.8 KiB to 24.0 KiB: mlp.gate_up_proj, mlp.down_proj; the host has no weight-only NVFP4 kernel
#   fix: TRTLLM_QWEN35_W4A4=1 keeps weight-only NVFP4 packed, and rounds its activations to 4 bits too

max_batch_size: 256                   # each reserves 4.8 KiB of state
max_seq_len: 4096                     # each token takes 128 bytes of KV cache
max_num_tokens: 2048                  # in one step
enable_chunked_prefill: true          # or prompts longer than max_num_tokens are rejected
kv_cache_config:
  free_gpu_memory_fraction: 0.9
  mamba_ssm_cache_dtype: bfloat16     # Qwen's configs name float32, which is twice bfloat16
  enable_block_reuse: false           # works only on hosts that snapshot recurrent state
