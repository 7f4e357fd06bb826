"""The host's reasoning and tool parsers that match a chat template.

The model type can't decide this: Qwen3.5's small and large models ship different templates.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from ..changes import (
    CLASSIC_RELEASE,
    use_flag,
)
from ..checkpoint.chat_template import ChatStyle, Thinking, ToolCalls
from ..findings import Finding, error, note
from ..hosts.capabilities import HostCapabilities

# These start inside the reasoning; `qwen3`, and `auto` which picks it, wait for an opening tag.
_START_IN_REASONING = ("qwen3_5", "deepseek-r1", "nano-v3", "nemotron-v3")
_WAIT_FOR_THE_TAG = ("qwen3", "auto")
_TOOL_PARSERS = {ToolCalls.XML: "qwen3_coder", ToolCalls.JSON: "qwen3"}


@dataclass(frozen=True)
class Parsers:
    reasoning: str | None = None
    tool: str | None = None

    def flags(self) -> list[str]:
        given = {"--reasoning_parser": self.reasoning, "--tool_parser": self.tool}
        return [word for flag, name in given.items() if name for word in (flag, name)]


def choose_parsers(style: ChatStyle, host: HostCapabilities) -> Parsers:
    reasoning = None
    if style.thinking is Thinking.OPEN:  # only the first follows a request's enable_thinking
        reasoning = "nano-v3" if host.nano_v3_parser else "deepseek-r1"
    elif style.thinking is not Thinking.NONE and host.qwen3_parser:
        reasoning = "qwen3"
    return Parsers(reasoning, _TOOL_PARSERS.get(style.tool_calls) if host.tool_parsers else None)


def check_parsers(style: ChatStyle, given: Parsers, host: HostCapabilities) -> Iterator[Finding]:
    right, opened = choose_parsers(style, host), style.thinking is Thinking.OPEN
    if given.reasoning in (_WAIT_FOR_THE_TAG if opened else _START_IN_REASONING):
        harm = "reasoning would leak into `content`" if opened else "whole answers would arrive as reasoning"
        fix = use_flag("reasoning_parser", right.reasoning)
        when = "unless every request switches enable_thinking" if host.native else "outside chat completions"
        message = f"{style.thinking.value}; with the parser {given.reasoning}, {harm}, {when}"
        yield error("reasoning-parser", message, fix, forceable=True)
    elif given.reasoning == "qwen3_5" and host.release and not host.qwen3_5_parser:
        message = f"{host} has no parser qwen3_5"
        yield error(
            "reasoning-parser", message, use_flag("reasoning_parser", right.reasoning), forceable=True
        )
    elif opened and host.native and given.reasoning in ("qwen3_5", "deepseek-r1"):
        message = (
            f"with the parser {given.reasoning}, a request that turns enable_thinking off may get "
            "its whole answer as reasoning"
        )
        yield note("reasoning-parser", message, f"--reasoning_parser {right.reasoning}")
    elif right.reasoning and not given.reasoning:
        message = style.thinking.value
        if host.native and not opened:
            message += ". A request that turns it on may be parsed wrongly"
        yield note("reasoning-parser", message, f"--reasoning_parser {right.reasoning}")

    wanted = _TOOL_PARSERS.get(style.tool_calls)
    if wanted and not right.tool:
        message = f"{host} parses no tool calls: they arrive as text"
        yield (error if given.tool else note)("tool-parser", message, CLASSIC_RELEASE)
    elif wanted and not given.tool:
        yield note("tool-parser", style.tool_calls.value, f"--tool_parser {wanted}")
    elif wanted and given.tool != wanted and not (given.tool == "auto" and wanted == "qwen3"):
        message = f"{style.tool_calls.value}; with the parser {given.tool} they would be lost"
        yield error("tool-parser", message, use_flag("tool_parser", wanted), forceable=True)
