"""What runs inside TensorRT-LLM's processes, on both of its backends."""
