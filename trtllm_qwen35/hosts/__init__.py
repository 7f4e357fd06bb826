"""What a TensorRT-LLM can do, its options, and how we patch it. No torch."""
