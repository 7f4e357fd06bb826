"""What is on disk: config, shards, names and quantization metadata. No torch."""

from .checkpoint import Checkpoint, cached_checkpoint, open_checkpoint, read_checkpoint

__all__ = ["Checkpoint", "cached_checkpoint", "open_checkpoint", "read_checkpoint"]
