"""Does the chat endpoint deliver what the model writes? Its raw completion of the same prompt tells."""

import json
from collections.abc import Iterator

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


def _opens_thinking(prompt: str) -> bool:
    return prompt.rstrip().endswith(_OPEN)


def _calls(text: str) -> bool:
    return any(mark in text for mark in _CALL_MARKS)


def _how(stream: bool) -> str:
    return "streamed" if stream else "not streamed"


def _judge_fields(answer: Answer, thinks: bool, raw: str, how: str) -> Iterator[Finding]:
    """`thinks`: the prompt ends inside a think block. `raw` is the unparsed reply, where it is known."""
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
    """For a reply that should end in text for the user."""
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


def _judge_call(answer: Answer, raw: str, how: str) -> Iterator[Finding]:
    written = raw.rpartition(_CLOSE)[2]
    if answer.tool_calls:
        # A model that names another tool or argument is no fault of the parser.
        if not _is_sound(answer):
            message = f"the tool call lacks its id, its name or its arguments ({how}): {answer.tool_calls[0]}"
            blame = error if _calls(written) and TOOL in written and "city" in written else warning
            yield blame("tool-call-malformed", message[:300], _TOOL_FIX)
    elif _calls(answer.text):
        message = f"the tool call arrives as text in `content` ({how}): {answer.text[-120:]!r}"
        yield error("tool-call-lost", message, _TOOL_FIX)
    elif _calls(written) and not answer.text.strip() and answer.finish_reason != "length":
        yield error("tool-call-lost", f"the model calls a tool, and the reply has no call ({how})", _TOOL_FIX)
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
        passed_the_end = (
            answer.text.strip().startswith(raw.text.strip()) and answer.text.strip() != raw.text.strip()
        )
        if (raw.finish_reason, answer.finish_reason) == ("stop", "length") and passed_the_end:
            message = f"the chat reply goes on past the end of the turn: {answer.text[:120]!r}"
            yield error(
                "turn-overrun", message, f"set eos_token_id to {prompter.stops} in generation_config.json"
            )


def _tool_chat(client: Client, prompter: Prompter, max_tokens: int) -> Iterator[Finding]:
    messages: list[Json] = [{"role": "user", "content": TOOL_QUESTION}]
    prompt = prompter.render(messages, tools=TOOLS)
    if prompt == prompter.render(messages):
        yield note("parsers-unverified", "the chat template takes no tools, so tool calls went untested")
        return
    thinks, budget = _opens_thinking(prompt), max(max_tokens, THINKING_TOKENS)
    raw = client.complete(prompt, budget).text
    for stream in (False, True):
        answer = client.chat(messages, budget, stream=stream, tools=TOOLS, tool_choice="auto")
        yield from _judge_fields(answer, thinks, raw, _how(stream))
        yield from _judge_call(answer, raw, _how(stream))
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
    """Each symptom once."""
    found: dict[tuple[str, str], Finding] = {}
    probes = {
        "chat": _plain_chat(client, prompter, question, max_tokens),
        "tool calls": _tool_chat(client, prompter, max_tokens),
    }
    for name, probe in probes.items():
        try:
            for finding in probe:
                found.setdefault((finding.code, finding.severity), finding)
        except Rejected as rejected:
            message = f"{name} went untested: {rejected.findings[0].message}"
            fix = f"the server needs room for {THINKING_TOKENS} tokens of reasoning; for tools, {_TOOL_FIX}"
            found["parsers-unverified", name] = warning("parsers-unverified", message, fix)
    return list(found.values())
