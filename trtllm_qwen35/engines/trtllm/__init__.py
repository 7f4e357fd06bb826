"""What the engines on TensorRT-LLM share."""
