"""A later host's own Qwen3.5. All of this was read from its source, and never run."""
