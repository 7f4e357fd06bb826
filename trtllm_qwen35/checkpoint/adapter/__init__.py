"""A LoRA adapter: what it adds to which weight, and which tensors it replaces."""

from .fitting import adapted
from .reading import EMBEDDING_MODULE, Adapter, read_adapter
from .updates import Term, Update

__all__ = ["EMBEDDING_MODULE", "Adapter", "Term", "Update", "adapted", "read_adapter"]
