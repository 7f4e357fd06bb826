"""The host's parser of XML tool calls, with arguments as the model wrote them.

Host fault: it strips each value and decodes HTML entities in it, which damages code and file contents.
Values are escaped on their way in, so that those two steps give them back.
"""

import html
import re
from typing import Any

from tensorrt_llm.serve.tool_parser.qwen3_coder_parser import Qwen3CoderToolParser

# The template puts one newline on either side of a value.
_PARAMETER = re.compile(r"(<parameter=[^>]+>)\n?(.*?)\n?(</parameter>)", re.DOTALL)
_ENTITIES = str.maketrans({character: f"&#{ord(character)};" for character in "&< \t\r\n"})


def _escape_values(text: str) -> str:
    return _PARAMETER.sub(lambda found: found[1] + found[2].translate(_ENTITIES) + found[3], text)


class ExactValues(Qwen3CoderToolParser):
    def _parse_block(self, block: str, *args: Any) -> Any:
        return super()._parse_block(_escape_values(block), *args)

    def _parse_and_stream_parameters(self, text: str, *args: Any) -> Any:
        calls = super()._parse_and_stream_parameters(_escape_values(text), *args)
        if calls:
            # Host fault: it closes the arguments only if this has more { than }, those in values included.
            self.streamed_args_for_tool[self.current_tool_id] = "{"
        return calls

    def _convert_param_value(self, escaped: str, name: str, schemas: dict[str, Any], *args: Any) -> Any:
        schema, value = schemas.get(name), html.unescape(escaped)
        kind = schema.get("type") if isinstance(schema, dict) else None
        if kind == "string":  # the host would make None of "null"
            return value
        if isinstance(kind, str):  # a number or a boolean, where spaces mean nothing
            escaped = value.strip().translate(_ENTITIES)
        return super()._convert_param_value(escaped, name, schemas, *args)
