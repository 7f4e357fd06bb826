"""`smoke`: proves a checkpoint, a server or an export right, against a reference that runs anywhere."""

# These are defined here, so that `--help` can show them without importing torch.
API_KEY_VARIABLE = "TRTLLM_QWEN35_API_KEY"
DEFAULT_TIMEOUT = 120.0
LONGEST_TIMEOUT = 86400.0
DEFAULT_WAIT = 900.0
DEFAULT_LONG_PROMPT = 1024
