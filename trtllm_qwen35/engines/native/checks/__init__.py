"""Checks for a host's own Qwen3.5."""
