"""Splits a reply into its reasoning, its content and its tool calls."""

import contextlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ....checkpoint.files import Json
from .requests import Function

_THINK, _END_THINK, _CALL = "<think>", "</think>", "<tool_call>"
_CALLS = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETERS = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


class Call(NamedTuple):
    name: str
    arguments: str


class Parsed(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: Sequence[Call] = ()


def without_unfinished(text: str, markers: Iterable[str]) -> str:
    """Less an ending that more text could turn into one of the markers."""
    begun = (
        length
        for marker in markers
        for length in range(1, min(len(marker), len(text) + 1))
        if text.endswith(marker[:length])
    )
    return text[: len(text) - max(begun, default=0)]


def _may_be_a_string(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    options = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(options, list):
        return any(map(_may_be_a_string, options))
    kinds = schema.get("type", "string" if "enum" in schema else None)
    return "string" in (kinds if isinstance(kinds, list) else [kinds])


def _typed(value: str, schema: Any) -> Any:
    """XML calls write every value bare, and templates write booleans as Python does."""
    if not _may_be_a_string(schema):
        with contextlib.suppress(ValueError):
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    return value


@dataclass(frozen=True)
class ReplyParser:
    prompt_opens_reasoning: bool
    functions: Sequence[Function]
    parallel_calls: bool

    def _schemas(self, name: str) -> Json:
        parameters = next((one.parameters for one in self.functions if one.name == name), None)
        properties = (parameters or {}).get("properties")
        return properties if isinstance(properties, dict) else {}

    def _call(self, text: str) -> Call | None:
        if function := _FUNCTION.fullmatch(text):
            name, schemas = function[1], self._schemas(function[1])
            arguments = {
                key: _typed(value, schemas.get(key)) for key, value in _PARAMETERS.findall(function[2])
            }
            return Call(name, json.dumps(arguments, ensure_ascii=False))
        try:
            call = json.loads(text)
            return Call(str(call["name"]), json.dumps(call.get("arguments", {}), ensure_ascii=False))
        except (ValueError, KeyError, TypeError):
            return None

    def _with_calls(self, reasoning: str, text: str, finished: bool) -> Parsed:
        """A call that can't be read stays in the content."""
        if not finished:
            return Parsed(reasoning, without_unfinished(text.partition(_CALL)[0], [_CALL]).rstrip())
        read = {found[0]: self._call(found[1]) for found in _CALLS.finditer(text)}
        calls = [call for found in _CALLS.finditer(text) if (call := read[found[0]])]
        content = _CALLS.sub(lambda found: "" if read[found[0]] else found[0], text)
        return Parsed(
            reasoning, content.rstrip() if calls else content, calls if self.parallel_calls else calls[:1]
        )

    def parse(self, text: str, finished: bool) -> Parsed:
        """As the text grows, the reasoning and the content only grow. Calls come at the end."""
        reasoning = ""
        if self.prompt_opens_reasoning or text.lstrip().startswith(_THINK):
            reasoning, closed, text = text.lstrip().removeprefix(_THINK).partition(_END_THINK)
            if not (closed or finished):
                reasoning = without_unfinished(reasoning, [_THINK, _END_THINK])
            reasoning, text = reasoning.strip(), text.lstrip()
        elif not finished and _THINK.startswith(text.lstrip()):
            return Parsed()
        return self._with_calls(reasoning, text, finished) if self.functions else Parsed(reasoning, text)
