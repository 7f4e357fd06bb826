"""The arguments of a running `LLM`, read as an options file is."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .values import Key


@dataclass(frozen=True)
class Arguments:
    values: Any
    """Nested mappings, or the host's pydantic models."""
    overrides: dict[Key, Any] = field(default_factory=dict)

    def get(self, *key: str) -> Any:
        """Returns an argument's value, or None if nobody set it and it is at the host's default."""
        if key in self.overrides:
            return self.overrides[key]
        owner, value = None, self.values
        for part in key:
            owner = value
            value = owner.get(part) if isinstance(owner, Mapping) else getattr(owner, part, None)
        fields = getattr(type(owner), "model_fields", {})
        unset = key[-1] in fields and key[-1] not in owner.model_fields_set  # type: ignore[union-attr]
        return None if unset and key[-1] != "decoding_type" else value

    def place(self, *key: str) -> str:
        return ""
