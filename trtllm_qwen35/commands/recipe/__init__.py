"""`recipe`: a commented options file that passes `check` and fits."""

from .recipe import write_recipe
from .wishes import Goal

__all__ = ["Goal", "write_recipe"]
