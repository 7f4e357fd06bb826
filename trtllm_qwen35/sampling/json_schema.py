"""What we need to know of a JSON Schema: the alternatives that it allows, and what xgrammar would ignore."""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from ..checkpoint.files import Json

_COMBINATIONS = ("anyOf", "oneOf", "allOf")
_NOT_ENFORCED = (
    *("multipleOf", "uniqueItems", "contains", "not", "if"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
)
LENGTHS, _STRING = ("minLength", "maxLength"), {"type": "string"}
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = (*_COMBINATIONS, "items", "prefixItems", "additionalProperties", "propertyNames")


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _referred(reference: str, root: Any) -> Any:
    for step in reference.split("/")[1:]:
        name = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(root, list):
            root = {str(index): item for index, item in enumerate(root)}
        root = root.get(name) if isinstance(root, dict) else None
    return root


def alternatives(schema: Any, root: Any) -> Iterator[Json]:
    """The schema, and each one that it refers to or combines. A circle of references is followed once."""
    pending, seen = [schema], set()
    while pending:
        one = pending.pop()
        if isinstance(one, dict) and id(one) not in seen:
            seen.add(id(one))
            yield one
            pending += [part for key in _COMBINATIONS for part in as_list(one.get(key))]
            if isinstance(reference := one.get("$ref"), str):
                pending.append(_referred(reference, root))


def mapped(schema: Any, change: Callable[[Json], Json]) -> Any:
    """Returns a copy in which `change` has had the schema and every one within it, the innermost first."""
    if isinstance(schema, list):
        return [mapped(part, change) for part in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {key: mapped(schema[key], change) for key in _SCHEMAS if key in schema}
    for key in (key for key in _MAPS_OF_SCHEMAS if isinstance(schema.get(key), dict)):
        inner[key] = {name: mapped(part, change) for name, part in schema[key].items()}
    return change(schema | inner)


def resolved(root: Json) -> Json:
    """The root of a recursive pydantic model only refers to its definition."""
    referred = _referred(root["$ref"], root) if isinstance(root.get("$ref"), str) else None
    return referred if isinstance(referred, dict) else root


def within(root: Json, part: Json) -> Json:
    """Returns a part of a schema as a schema of its own, whose references still lead into `root`."""

    def moved(schema: Json) -> Json:
        reference = schema.get("$ref")
        return schema | {"$ref": f"#/$defs/root{reference[1:]}"} if isinstance(reference, str) else schema

    own = mapped(part, moved)
    return part if own == part else own | {"$defs": {"root": mapped(root, moved)}}


def keywords_not_enforced(schema: Any) -> Iterator[str]:
    """xgrammar compiles a schema that has these keywords as if it lacked them."""
    if not isinstance(schema, dict):
        return
    yield from (key for key in _NOT_ENFORCED if schema.get(key))
    if len(as_list(schema.get("allOf"))) > 1:
        yield "allOf"
    if "properties" in schema:
        yield from (f"{key} beside properties" for key in ("anyOf", "oneOf") if key in schema)
    if schema.get("pattern"):
        yield from (f"{key} beside pattern" for key in LENGTHS if schema.get(key))
    limits_names = schema.get("propertyNames", _STRING) != _STRING
    if limits_names and isinstance(schema.get("additionalProperties"), dict):
        yield "propertyNames beside additionalProperties"
    maps = [schema[key] for key in _MAPS_OF_SCHEMAS if isinstance(schema.get(key), dict)]
    inner = [part for key in _SCHEMAS for part in as_list(schema.get(key))]
    for part in (*inner, *(part for named in maps for part in named.values())):
        yield from keywords_not_enforced(part)


def json_format(schema: Any) -> Json:
    return {"type": "json_schema", "json_schema": schema}
