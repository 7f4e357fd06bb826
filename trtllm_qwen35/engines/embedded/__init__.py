"""The embedded engine: Transformers runs the model, with dequantized weights, on any machine."""

# These are defined here, so that `--help` can show them without importing torch.
DEFAULT_PROMPT = "What is the capital of France?"
DEFAULT_MAX_TOKENS = 64
