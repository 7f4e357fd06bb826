"""Writing a clean, standard checkpoint. Imports torch only when a weight must be decoded."""

from .convert import convert_checkpoint

__all__ = ["convert_checkpoint"]
