"""Turns our formats into a structural tag that the host's xgrammar compiles rightly.

With `limits` false, strings have no `maxLength`, which `LengthLimits` then enforces.
"""

import json
import re
from typing import Any

from ..checkpoint.files import Json
from .json_schema import LENGTHS, as_list, mapped
from .json_values import BOUNDS, CHARACTER, NUMBER, number_pattern, string_pattern

# With any whitespace allowed, a model may write it for ever, and xgrammar's own bound on it takes a hundred
# times the memory. So JSON has one of the three usual layouts.
_JSON_LAYOUTS: tuple[Json, ...] = ({}, {"separators": (",", ":")}, {"indent": 2})
_PLACEHOLDER = re.compile(r'\\"(qwen35_value_\d+)\\"')
_RULE_NAME = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|\b(root\w*)')
_BARE_CHARACTER = "([^<]|<[^/]|</[^p]|</p[^a])"
"""Any text but the start of `</parameter>`."""


def enclosed(format_: Json) -> Json:
    """The format as a plain grammar. xgrammar lets only some of its formats be each other's alternatives."""
    return {"type": "enclosed", "content": format_}


def bare_pattern(pattern: str) -> Json:
    return {"type": "bare_pattern", "pattern": pattern}


def limited_text(longest: int, unlimited: Json) -> Json:
    """An XML parameter's string with a `maxLength`. `unlimited` is the same without one."""
    return {"type": "limited_text", "longest": longest, "unlimited": unlimited}


def _rules(name: str, pattern: str) -> str:
    import xgrammar

    rules = str(xgrammar.Grammar.from_regex(pattern))
    return _RULE_NAME.sub(lambda match: match[0].replace("root", name, 1) if match[1] else match[0], rules)


def _value_pattern(schema: Json, limits: bool) -> str | None:
    """Returns our own pattern for a value that xgrammar would get wrong."""
    kind = schema.get("type")
    if "const" in schema or "enum" in schema:
        return None
    if kind in ("number", "integer") and any(key in schema for key in BOUNDS):
        return number_pattern(schema)
    if kind == "string" and schema.get("pattern"):
        return f'"({string_pattern(schema["pattern"], escaped=True)})"'
    if kind == "string" and any(key in schema for key in LENGTHS):
        shortest, longest = schema.get("minLength", 0), schema.get("maxLength", "") if limits else ""
        return f'"{CHARACTER}{{{shortest},{longest}}}"'
    return None


def _json_grammars(schema: Json, limits: bool) -> list[str]:
    """xgrammar compiles the structure, with a placeholder for each value that gets a rule of ours."""
    import xgrammar

    rules: dict[str, str] = {}

    def prepare(part: Json) -> Json:
        definitions = {key: part[key] for key in ("$defs", "definitions") if key in part}
        if isinstance(part.get("type"), list) and not ("enum" in part or "const" in part):
            return definitions | {"anyOf": [prepare(part | {"type": kind}) for kind in part["type"]]}
        if pattern := _value_pattern(part, limits):
            name = f"qwen35_value_{len(rules)}"
            rules[name] = _rules(name, pattern)
            return definitions | {"const": name}
        if part.get("propertyNames") == {"type": "string"}:  # With this it would ignore the values' schema.
            part = {key: value for key, value in part.items() if key != "propertyNames"}
        unlisted = [name for name in as_list(part.get("required")) if name not in part.get("properties", ())]
        if unlisted:
            return part | {"properties": part.get("properties", {}) | {name: {} for name in unlisted}}
        return part

    prepared, grammars = json.dumps(mapped(schema, prepare)), []
    for layout in _JSON_LAYOUTS:
        text = str(xgrammar.Grammar.from_json_schema(prepared, any_whitespace=False, **layout))
        text = re.sub(
            r"(?m)^basic_number ::= .*$",
            lambda _: _rules("qwen35_number", NUMBER) + "basic_number ::= qwen35_number",
            text,
        )
        used = dict.fromkeys(_PLACEHOLDER.findall(text))
        grammars.append(_PLACEHOLDER.sub(r'" \1 "', text) + "".join(rules[name] for name in used))
    return list(dict.fromkeys(grammars))


def _expanded(format_: Any, limits: bool) -> Any:
    import xgrammar

    if isinstance(format_, list):
        return [_expanded(item, limits) for item in format_]
    if not isinstance(format_, dict):
        return format_
    match format_.get("type"):
        case "enclosed":
            grammar = xgrammar.Grammar.from_structural_tag(structural_tag(format_["content"], limits))
            return {"type": "grammar", "grammar": str(grammar)}
        case "bare_pattern":
            return {"type": "regex", "pattern": string_pattern(format_["pattern"], escaped=False)}
        case "limited_text" if limits:
            return {"type": "regex", "pattern": f"{_BARE_CHARACTER}{{0,{format_['longest']}}}\n"}
        case "limited_text":
            return format_["unlimited"]
        case "json_schema":
            grammars = _json_grammars(format_["json_schema"], limits)
            elements = [{"type": "grammar", "grammar": grammar} for grammar in grammars]
            return {"type": "or", "elements": elements}
    return {key: _expanded(value, limits) for key, value in format_.items()}


def structural_tag(format_: Json, limits: bool) -> str:
    return json.dumps({"type": "structural_tag", "format": _expanded(format_, limits)})
