"""A native host's reasoning and tool parsers that match a chat template. Our own routes need none.

The model type can't decide this: Qwen3.5's small and large models ship different templates.
"""

from collections.abc import Iterator

from ...changes import use_flag
from ...checkpoint.chat_template import ChatStyle, Thinking, ToolCalls
from ...findings import Finding, error, note
from ...hosts.capabilities import HostCapabilities
from ..requests import Parsers

# The first parsers start inside the reasoning. `qwen3`, and `auto` which picks it, wait for an opening tag.
_START_IN_REASONING = ("qwen3_5", "deepseek-r1", "nano-v3", "nemotron-v3")
_WAIT_FOR_THE_TAG = ("qwen3", "auto")
_TOOL_PARSERS = {ToolCalls.XML: "qwen3_coder", ToolCalls.JSON: "qwen3"}


def choose_parsers(style: ChatStyle, host: HostCapabilities) -> Parsers:
    if not host.native:
        return Parsers()
    reasoning = None
    if style.thinking is not Thinking.NONE:  # Only nano-v3 follows a request's enable_thinking.
        reasoning = "nano-v3" if style.thinking is Thinking.OPEN else "qwen3"
    return Parsers(reasoning, _TOOL_PARSERS.get(style.tool_calls))


def _unknown_to_the_host(given: Parsers, host: HostCapabilities) -> Iterator[Finding]:
    """Our routes ignore the flags, but `trtllm-serve` still reads them."""
    known = {"qwen3_5": host.qwen3_5_parser, "qwen3": host.qwen3_parser, "nano-v3": host.nano_v3_parser}
    if host.release and not known.get(given.reasoning or "", True):
        message = f"{host} has no parser {given.reasoning}, and none is needed"
        yield error("reasoning-parser", message, use_flag("reasoning_parser", None), forceable=True)
    if given.tool and not host.tool_parsers:
        message = f"{host} has no --tool_parser, and none is needed"
        yield error("tool-parser", message, use_flag("tool_parser", None))


def check_parsers(style: ChatStyle, given: Parsers, host: HostCapabilities) -> Iterator[Finding]:
    if not host.native:
        yield from _unknown_to_the_host(given, host)
        return
    right, opened = choose_parsers(style, host), style.thinking is Thinking.OPEN
    fix = use_flag("reasoning_parser", right.reasoning)
    if given.reasoning in (_WAIT_FOR_THE_TAG if opened else _START_IN_REASONING):
        harm = "reasoning would leak into `content`" if opened else "whole answers would arrive as reasoning"
        message = (
            f"{style.thinking.value}; with the parser {given.reasoning}, {harm}, "
            "unless every request switches enable_thinking"
        )
        yield error("reasoning-parser", message, fix, forceable=True)
    elif given.reasoning == "qwen3_5" and not host.qwen3_5_parser:
        yield error("reasoning-parser", f"{host} has no parser qwen3_5", fix, forceable=True)
    elif opened and given.reasoning in ("qwen3_5", "deepseek-r1"):
        message = (
            f"with the parser {given.reasoning}, a request that turns enable_thinking off may get "
            "its whole answer as reasoning"
        )
        yield note("reasoning-parser", message, fix.text)
    elif right.reasoning and not given.reasoning:
        doubt = "" if opened else ". A request that turns it on may be parsed wrongly"
        message = style.thinking.value + doubt
        yield note("reasoning-parser", message, fix.text)

    if right.tool and not given.tool:
        yield note("tool-parser", style.tool_calls.value, f"--tool_parser {right.tool}")
    elif right.tool and given.tool != right.tool and (given.tool, right.tool) != ("auto", "qwen3"):
        message = f"{style.tool_calls.value}; with the parser {given.tool} they would be lost"
        yield error("tool-parser", message, use_flag("tool_parser", right.tool), forceable=True)
