"""Does the chat endpoint deliver what the model writes? Its raw completion of the same prompt tells."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace

from ...checkpoint.files import Json
from ...findings import Finding, error, note, warning
from .client import Client, Rejected
from .prompts import Prompter
from .replies import Answer

THINKING_TOKENS = 1024
TOOL = "get_weather"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": TOOL,
            "description": "Get the current weather in a city.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "The city's name."}},
                "required": ["city"],
            },
        },
    }
]
TOOL_QUESTION = f"What is the weather in Oslo now? Use the {TOOL} tool."
TOOL_RESULT = '{"temperature_celsius": 17, "sky": "cloudy"}'
_OPEN, _CLOSE, _CALL_MARKS = "<think>", "</think>", ("<tool_call>", "<function=")
_TOOL_FIX = (
    "start the server with the parser for this template: for Qwen3.5's own, --tool_parser qwen3_coder "
    "(vLLM: --enable-auto-tool-choice --tool-call-parser qwen3_coder; SGLang: --tool-call-parser qwen3_coder)"
)
_OUR_FIX = (
    "this server chooses its own parsers: if it was started with a parser flag or another chat template, "
    "leave that out, and otherwise file an issue with this report"
)
_OTHER_FORMAT_FIX = (
    "a tool parser is running, and can't read this call: see the server's log, and check that the parser "
    "is the one for this template, which is qwen3_coder for Qwen3.5's own"
)
_CALLED_NAME = re.compile(r'<function=([^>\n]+)>|<tool_call>\s*\{\s*"name"\s*:\s*"([^"]+)"')
_FIXED_BY_PARSERS = {"reasoning-in-content", "answer-in-reasoning", "tool-call-lost", "tool-call-malformed"}


def _opens_thinking(prompt: str) -> bool:
    return prompt.rstrip().endswith(_OPEN)


def _calls(text: str) -> bool:
    return any(mark in text for mark in _CALL_MARKS)


def _unoffered_tool(text: str) -> str | None:
    """Return the name that `text` calls, unless it also calls the offered tool."""
    names = [(xml or in_json).strip() for xml, in_json in _CALLED_NAME.findall(text)]
    return names[0][:60] if names and TOOL not in names else None


def _how(stream: bool) -> str:
    return "streamed" if stream else "not streamed"


def _judge_fields(answer: Answer, thinks: bool, raw: str, how: str) -> Iterator[Finding]:
    """Yields findings about reasoning and content that arrive in each other's fields.

    `thinks` says that the prompt ends inside a think block. `raw` is the unparsed reply, where it is known.
    """
    content, reasoning = answer.text.strip(), answer.reasoning.strip()
    thought = raw.partition(_CLOSE)[0].strip()[:40] if thinks else ""
    unfinished = thinks and answer.finish_reason == "length"
    untagged = content and not reasoning and (unfinished or (thought and content.startswith(thought)))
    if _OPEN in content or _CLOSE in content or untagged:
        fix = (
            "start the server with the reasoning parser for this template: --reasoning_parser nano-v3 if "
            "it opens the think block, or else qwen3 (vLLM and SGLang: --reasoning-parser qwen3)"
        )
        yield error("reasoning-in-content", f"reasoning arrives in `content` ({how}): {content[:120]!r}", fix)
    elif reasoning and not content and not answer.tool_calls and not thinks and _OPEN not in raw:
        message = f"the answer arrives as reasoning, and `content` is empty ({how}): {reasoning[:120]!r}"
        fix = "this template opens no think block: start the server without a parser that assumes one"
        yield error("answer-in-reasoning", message, fix)


def _judge_answer(answer: Answer, thinks: bool, raw: str, how: str) -> list[Finding]:
    """Judges a reply that should end in text for the user."""
    findings = list(_judge_fields(answer, thinks, raw, how))
    if findings or answer.text.strip() or answer.tool_calls:
        return findings
    if answer.finish_reason == "length":
        message = (
            f"the model was still reasoning when its tokens ran out ({how}), so its answer went untested"
        )
        return [warning("parsers-unverified", message, "raise --max_tokens")]
    if raw and not raw.rpartition(_CLOSE)[2].strip():
        return []  # the model itself says nothing
    fix = "check the server's reasoning and tool parsers"
    return [error("reply-empty", f"the chat reply has no `content` ({how})", fix)]


def _is_sound(answer: Answer) -> bool:
    try:
        return all(
            call.id and call.name == TOOL and isinstance(json.loads(call.arguments)["city"], str)
            for call in answer.tool_calls
        )
    except (ValueError, TypeError, KeyError, RecursionError):
        return False


def _lost_call(answer: Answer, written: str, how: str, parsed_otherwise: bool) -> Finding:
    """Reports a lost tool call.

    The fix gives the parser's flags only if nothing shows that a parser is running, or that it is not to
    blame.
    """
    as_text = _calls(answer.text)
    if as_text:
        message = f"the tool call arrives as text in `content` ({how}): {answer.text[-120:]!r}"
    else:
        message = f"the model calls a tool, and the reply has no call ({how})"
    if name := _unoffered_tool(answer.text if as_text else written):
        message += f"; the model calls {name!r}, and only {TOOL!r} was offered"
        fix = (
            "some parsers drop a call to a tool that was not offered, so give your clients' tools the names "
            "that this model calls; --no_parsers leaves out this test"
        )
    elif parsed_otherwise:
        fix = (
            f"the server's tool parser works, except when the reply is {how}: "
            "switch `stream` in requests with tools, or upgrade the server"
        )
    elif as_text:
        fix = _TOOL_FIX
    elif _calls(answer.reasoning):
        fix = "the reasoning parser takes the call for reasoning: use the one for this template"
    else:
        fix = _OTHER_FORMAT_FIX
    return error("tool-call-lost", message, fix)


def _judge_call(answer: Answer, raw: str, how: str, parsed_otherwise: bool) -> Iterator[Finding]:
    """`parsed_otherwise` says that the same request got a call with `stream` set the other way."""
    written = raw.rpartition(_CLOSE)[2]
    says_nothing = not answer.text.strip() and answer.finish_reason != "length"
    if answer.tool_calls:
        # A model that names another tool or argument is no fault of the parser.
        name = _unoffered_tool(written)
        if name and answer.tool_calls[0].name == name:
            message = f"the model calls {name!r}, which was not offered, so a tool's result went untested"
            yield warning("parsers-unverified", message)
        elif not _is_sound(answer):
            message = f"the tool call lacks its id, its name or its arguments ({how}): {answer.tool_calls[0]}"
            blame = error if _calls(written) and TOOL in written and "city" in written else warning
            yield blame("tool-call-malformed", message[:300], _OTHER_FORMAT_FIX)
    elif _calls(answer.text) or (_calls(written) and says_nothing):
        yield _lost_call(answer, written, how, parsed_otherwise)
    else:
        message = f"the reply calls no tool ({how}), so the tool parser went untested"
        yield warning("parsers-unverified", message, "check that the server passes `tools` to the template")


def _plain_chat(client: Client, prompter: Prompter, question: str, max_tokens: int) -> Iterator[Finding]:
    messages = [{"role": "user", "content": question}]
    prompt = prompter.render(messages)
    thinks = _opens_thinking(prompt)
    budget = max(max_tokens, THINKING_TOKENS * thinks)
    raw = client.complete(prompt, budget)
    for stream in (False, True):
        answer = client.chat(messages, budget, stream=stream)
        if answer.prompt_tokens and raw.prompt_tokens and answer.prompt_tokens != raw.prompt_tokens:
            message = (
                f"the server makes {answer.prompt_tokens} tokens of a chat for which the checkpoint's "
                f"template makes {raw.prompt_tokens}, so its parsers went untested"
            )
            yield warning("chat-template-differs", message, "check its chat template and that one's defaults")
            return
        yield from _judge_answer(answer, thinks, raw.text, _how(stream))
        chatted, completed = answer.text.strip(), raw.text.strip()
        passed_the_end = chatted.startswith(completed) and chatted != completed
        if (raw.finish_reason, answer.finish_reason) == ("stop", "length") and passed_the_end:
            message = f"the chat reply goes on past the end of the turn: {answer.text[:120]!r}"
            fix = f"set eos_token_id to {prompter.stops} in generation_config.json"
            yield error("turn-overrun", message, fix)


def _tool_chat(client: Client, prompter: Prompter, max_tokens: int) -> Iterator[Finding]:
    messages: list[Json] = [{"role": "user", "content": TOOL_QUESTION}]
    prompt = prompter.render(messages, tools=TOOLS)
    if prompt == prompter.render(messages):
        yield note("parsers-unverified", "the chat template takes no tools, so tool calls went untested")
        return
    thinks, budget = _opens_thinking(prompt), max(max_tokens, THINKING_TOKENS)
    raw = client.complete(prompt, budget).text
    answers: list[Answer] = []
    try:
        for stream in (False, True):
            answers.append(client.chat(messages, budget, stream=stream, tools=TOOLS, tool_choice="auto"))
    finally:  # the first reply is judged even if the server refuses to stream
        parsed = any(answer.tool_calls for answer in answers)
        for stream, answer in zip((False, True), answers, strict=False):
            yield from _judge_fields(answer, thinks, raw, _how(stream))
            yield from _judge_call(answer, raw, _how(stream), parsed)
    answer = answers[-1]
    if not (answer.tool_calls and _is_sound(answer)):
        return
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in answer.tool_calls
    ]
    messages.append({"role": "assistant", "content": answer.text, "tool_calls": calls})
    messages += [
        {"role": "tool", "tool_call_id": call.id, "content": TOOL_RESULT} for call in answer.tool_calls
    ]
    try:
        answer = client.chat(messages, budget, stream=True, tools=TOOLS, tool_choice="auto")
    except Rejected as rejected:
        message = f"the server refuses its own tool call with the result: {rejected.findings[0].message}"
        fix = "see its log: it must parse a call's `arguments` from JSON before it renders the template"
        yield error("tool-result-refused", message, fix)
        return
    yield from _judge_answer(answer, thinks, "", "streamed, after a tool's result")


def check_parsers(client: Client, prompter: Prompter, question: str, max_tokens: int) -> list[Finding]:
    """Tests the server's reasoning and tool parsers, and reports each symptom once."""
    found: dict[tuple[str, str], Finding] = {}
    probes = {
        "chat": _plain_chat(client, prompter, question, max_tokens),
        "tool calls": _tool_chat(client, prompter, max_tokens),
    }
    for name, probe in probes.items():
        try:
            for finding in probe:
                if finding.code in _FIXED_BY_PARSERS and client.is_ours:
                    finding = replace(finding, fix=_OUR_FIX)
                found.setdefault((finding.code, finding.severity), finding)
        except Rejected as rejected:
            message = f"{name} went untested: {rejected.findings[0].message}"
            fix = f"the server needs room for {THINKING_TOKENS} tokens of reasoning"
            fix += "" if client.is_ours else f"; for tools, {_TOOL_FIX}"
            found["parsers-unverified", name] = warning("parsers-unverified", message, fix)
    return list(found.values())
