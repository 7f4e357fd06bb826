"""The grammar of a reply, as the format of one of xgrammar's structural tags.

Only what the host's xgrammar 0.1.25 has is used. Its own format for Qwen's XML parameters is not: it refuses
the newlines that the template writes.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from ..checkpoint.chat_template import ToolCalls
from ..checkpoint.files import Json
from ..sampling.grammar_formats import bare_pattern, enclosed, limited_text
from ..sampling.json_schema import alternatives, as_list, json_format, keywords_not_enforced, resolved, within
from ..sampling.settings import END_THINK, THINK
from .arguments import ArgumentType, to_json
from .conversation import Conversation, OutputFormat, Tool, ToolChoice
from .errors import BadRequest
from .reply_parser import CALL, END_CALL, END_FUNCTION, END_PARAMETER, FUNCTION, PARAMETER

ANY_OBJECT = {"type": "object"}
_ANY_TEXT = {"type": "any_text"}
_NOTHING = {"type": "grammar", "grammar": 'root ::= ""'}
_NEWLINE = {"type": "const_string", "value": "\n"}
_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]\d\d:\d\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_BLANK_LINE_AT_MOST = {"type": "regex", "pattern": r"[\n ]{0,2}"}
_OBJECT_KEYWORDS = ("anyOf", "oneOf", "allOf", "$ref", "patternProperties", "minProperties", "maxProperties")


def _tag(begin: str, content: Json, end: str) -> Json:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def _sequence(*elements: Json) -> Json:
    return {"type": "sequence", "elements": list(elements)} if elements else _NOTHING


def _either(*elements: Json) -> Json:
    return {"type": "or", "elements": list(elements)} if len(elements) > 1 else elements[0]


def _refuse_keywords(keywords: Iterator[str], field: str) -> None:
    if keyword := next(keywords, None):
        raise BadRequest(field, f"this server can't enforce the schema's keyword {keyword}; leave it out")


def schema_format(schema: Json, field: str) -> OutputFormat:
    _refuse_keywords(keywords_not_enforced(schema), field)
    return OutputFormat(field, json_format(schema))


def _text_without_calls() -> Json:
    """Returns a grammar for text that has no `<tool_call>` tag.

    Its rule `after_n` matches the rest of a text that ends in the tag's first n characters.
    """
    rules = ["root ::= after_0", 'after_0 ::= "" | "<" after_1 | [^<] after_0']
    for count, following in enumerate(CALL[1:], 1):
        goes_on = f' | "{following}" after_{count + 1}' if count + 1 < len(CALL) else ""
        rules.append(f'after_{count} ::= "" | "<" after_1 | [^<{following}] after_0{goes_on}')
    return {"type": "grammar", "grammar": "\n".join(rules)}


def _line(value: Json) -> Json:
    return _sequence(value, _NEWLINE)


def _bare_strings(schema: Json, strict: bool) -> Iterator[Json]:
    """Yields the forms of a string value, which an XML call writes without quotes and ends with a newline."""
    if "const" in schema or "enum" in schema:
        for choice in [schema["const"]] if "const" in schema else as_list(schema["enum"]):
            if isinstance(choice, str):
                yield {"type": "const_string", "value": f"{choice}\n"}
    elif "string" not in as_list(schema.get("type")):
        return
    elif not strict:
        yield _ANY_TEXT
    elif pattern := schema.get("pattern") or _FORMATS.get(schema.get("format", "")):
        yield _line(bare_pattern(pattern))
    else:
        start = {"type": "regex", "pattern": rf"[^\x00]{{{schema.get('minLength', 0)}}}[^\x00]"}
        text = _sequence(start, _ANY_TEXT) if schema.get("minLength") else _ANY_TEXT
        yield limited_text(schema["maxLength"], text) if "maxLength" in schema else text


def _json_values(schema: Json) -> Iterator[Json]:
    """The schemas of the values that are not strings."""
    if "const" in schema or "enum" in schema:
        choices = [schema["const"]] if "const" in schema else as_list(schema["enum"])
        yield from ({"const": choice} for choice in choices if not isinstance(choice, str))
    else:
        yield from (schema | {"type": kind} for kind in as_list(schema.get("type")) if kind != "string")


def _parameter(name: str, schema: Any, tool: Tool) -> Json:
    root = tool.parameters or {}
    leaves = list(alternatives(schema, root))
    values = [value for leaf in leaves for value in _bare_strings(leaf, tool.strict)]
    values += [_line(json_format(within(root, value))) for leaf in leaves for value in _json_values(leaf)]
    if not values and not ArgumentType.of(name, root).types:
        is_nested = any("properties" in leaf or "items" in leaf for leaf in leaves)
        values = [_line(json_format(within(root, schema))) if is_nested else _ANY_TEXT]
    # Free text ends at the first closing tag, where the parser may end it too.
    return _line(_either(*(_tag(f"{PARAMETER}{name}>\n", value, END_PARAMETER) for value in values)))


def _xml_parameters(tool: Tool) -> Json:
    """The parameters come in the order of the schema."""
    schema = resolved(tool.parameters or {})
    unsupported = (keyword for keyword in _OBJECT_KEYWORDS if keyword in schema)
    if tool.strict:
        _refuse_keywords(unsupported, "tools")
    elif next(unsupported, None) or schema.get(
        "additionalProperties", bool(schema) and "properties" not in schema
    ):
        return _ANY_TEXT
    properties, required = schema.get("properties") or {}, as_list(schema.get("required"))
    if not isinstance(properties, dict):
        raise BadRequest("tools", f"the properties of {tool.name} are not a JSON object")
    properties = properties | {name: {} for name in required if name not in properties}
    parameters = {name: _parameter(name, value, tool) for name, value in properties.items()}
    return _sequence(
        *(one if name in required else _either(_NOTHING, one) for name, one in parameters.items())
    )


def _call(tool: Tool, syntax: ToolCalls, follows_schema: bool) -> Json:
    if tool.strict:
        _refuse_keywords(keywords_not_enforced(tool.parameters), "tools")
    follows_schema = follows_schema or tool.strict
    if syntax is ToolCalls.JSON:
        arguments = json_format(tool.parameters if follows_schema and tool.parameters else ANY_OBJECT)
        return _tag(f'{CALL}\n{{"name": {to_json(tool.name)}, "arguments": ', arguments, f"}}\n{END_CALL}")
    parameters = _xml_parameters(tool) if follows_schema else _ANY_TEXT
    return _tag(f"{CALL}\n{FUNCTION}{tool.name}>\n", parameters, f"{END_FUNCTION}\n{END_CALL}")


def _only_calls(calls: Sequence[Json], one_call: bool) -> Json:
    form = {"type": "tags_with_separator", "tags": calls, "separator": "\n"}
    return form | {"at_least_one": True, "stop_after_first": one_call}


def after_reasoning(answer: Json, *, opened: bool, optional: bool) -> Json:
    """`opened` says that the prompt ends inside the reasoning, and `optional` that the reply may open it."""
    if not (opened or optional):
        return answer
    reasoned = _sequence(_tag("" if opened else THINK, _ANY_TEXT, END_THINK), _BLANK_LINE_AT_MOST, answer)
    return reasoned if opened else _either(reasoned, answer)


def constrains_calls(conversation: Conversation) -> bool:
    tools = conversation.callable_tools
    is_bound = conversation.must_call or conversation.output_format or any(tool.strict for tool in tools)
    return bool(tools and is_bound)


def reply_grammar(
    conversation: Conversation, syntax: ToolCalls, *, opened: bool, optional: bool, loose: bool = False
) -> Json | None:
    """With `loose`, a tool that is not strict may get any arguments even where it must be called."""
    output = conversation.output_format
    if not constrains_calls(conversation):
        if output:
            return after_reasoning(output.grammar, opened=opened, optional=optional)
        forbids_calls = conversation.tools and conversation.tool_choice is ToolChoice.NONE
        return _text_without_calls() if forbids_calls else None
    calls = [
        _call(tool, syntax, conversation.must_call and not loose) for tool in conversation.callable_tools
    ]
    only_calls = _only_calls(calls, conversation.one_call)
    if conversation.must_call:
        return after_reasoning(only_calls, opened=opened, optional=optional)
    if output:
        either = _either(enclosed(output.grammar), enclosed(only_calls))
        return after_reasoning(either, opened=opened, optional=optional)
    # The second form lets a reply end with a well-formed call in reasoning that it never closed.
    text_and_calls = {"type": "triggered_tags", "triggers": [CALL], "tags": calls}
    if not (opened or optional):
        return text_and_calls
    reasoning = _tag("" if opened else THINK, _ANY_TEXT, END_THINK)
    return _either(_sequence(reasoning, text_and_calls), text_and_calls)
