"""An XML tool call writes every value bare. The tool's schema says what type each one is."""

import ast
import contextlib
import json
import warnings
from dataclasses import dataclass
from typing import Any

from ..checkpoint.files import Json
from ..sampling.json_schema import alternatives, as_list

_TYPE_NAMES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}
_LONGEST_PYTHON_LITERAL = 1 << 16


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _literal(text: str) -> tuple[Any, str] | None:
    """Returns a JSON or Python literal's value, and its JSON.

    Qwen3.5's templates write `True` and `None`, so models write Python too.
    """
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(text)
        to_json(value)  # This refuses NaN and infinity.
        return value, text.strip()
    if len(text) <= _LONGEST_PYTHON_LITERAL:
        errors = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
        with contextlib.suppress(*errors), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            value = ast.literal_eval(text.strip())
            if isinstance(value, bool | list | dict | None):
                return value, to_json(value).encode().decode()  # This refuses half of a surrogate pair.
    return None


@dataclass(frozen=True)
class ArgumentType:
    types: frozenset[str]
    """The JSON types that the schema allows. The set is empty where the schema says nothing."""
    choices: tuple[Any, ...]

    @classmethod
    def of(cls, name: str, parameters: Json | None) -> "ArgumentType":
        objects = list(alternatives(parameters, parameters))
        declared = [one["properties"] for one in objects if isinstance(one.get("properties"), dict)]
        schemas = [properties[name] for properties in declared if name in properties]
        schemas = schemas or [one.get("additionalProperties") for one in objects]
        types: set[str] = set()
        choices: list[Any] = []
        for schema in alternatives({"anyOf": schemas}, parameters):
            types.update(kind for kind in as_list(schema.get("type")) if isinstance(kind, str))
            types.update(["null"] if schema.get("nullable") else [])
            choices += [schema["const"]] if "const" in schema else as_list(schema.get("enum"))
        return cls(frozenset(types | {_TYPE_NAMES[type(choice)] for choice in choices}), tuple(choices))

    @property
    def is_only_text(self) -> bool:
        return self.types == {"string"}

    def _allows(self, value: Any) -> bool:
        kind = _TYPE_NAMES[type(value)]
        if kind in ("integer", "number") and "number" in self.types:
            return True
        return kind != "string" and kind in self.types

    def as_json(self, text: str) -> str:
        """Text that is no value of an allowed type stays a string, for the tool to reject."""
        literal = None if self.is_only_text or text in self.choices else _literal(text)
        if literal and ("string" not in self.types or self._allows(literal[0])):
            return literal[1]
        return to_json(text)
