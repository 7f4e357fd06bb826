"""Sets up the parsing of a chat reply once its prompt is known.

Host fault: one reasoning parser serves every request, and assumes how the prompt ends. This family's
templates end it inside `<think>` or after `</think>`, as each request chooses. With the wrong assumption,
`content` is empty and tool calls are lost, or reasoning leaks into `content`.
"""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

OPEN, CLOSE = "<think>", "</think>"
_STARTS_IN_REASONING = "deepseek-r1"  # which every host has
_ENDING_TOKENS = 16


@dataclass
class _Chat:
    parsing: Any = None
    """The host's `ChatPostprocArgs`, which it passes on only to workers."""


_chat: ContextVar[_Chat | None] = ContextVar("chat", default=None)


@contextlib.contextmanager
def chat_request() -> Iterator[None]:
    token = _chat.set(_Chat())
    try:
        yield
    finally:
        _chat.reset(token)


def remember_parsing(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    parsing = original(*args, **kwargs)
    if chat := _chat.get():
        chat.parsing = parsing
    return parsing


def _fit_grammar(guide: Any, opened: bool) -> None:
    """Host fault: for `response_format` it demands a whole think block first, whatever the prompt has."""
    tag = json.loads(guide.structural_tag)
    match tag.get("format"):
        case {"type": "sequence", "elements": [{"type": "tag", "begin": "<think>"} as thinking, answer]}:
            if opened:
                thinking["begin"] = ""
            else:
                tag["format"] = answer
            guide.structural_tag = json.dumps(tag)


def _fit_reasoning(parsing: Any, ending: str, guide: Any) -> None:
    if guide is not None and guide.structural_tag is None:  # this grammar leaves no room for reasoning
        parsing.reasoning_parser = None
    elif ending.endswith((OPEN, CLOSE)):
        opened = ending.endswith(OPEN)
        parsing.reasoning_parser = _STARTS_IN_REASONING if opened else None
        if guide is not None:
            _fit_grammar(guide, opened)


def fit_to_prompt(inputs: Mapping[str, Any], sampling_params: Any, tokenizer: Any) -> None:
    """Does nothing outside a chat request."""
    chat = _chat.get()
    if chat is None or chat.parsing is None:
        return
    if chat.parsing.reasoning_parser is not None:
        text = inputs.get("prompt") or tokenizer.decode(inputs.get("prompt_token_ids", [])[-_ENDING_TOKENS:])
        _fit_reasoning(chat.parsing, text.rstrip(), sampling_params.guided_decoding)
    if getattr(chat.parsing, "tool_parser", None) == "qwen3_coder":
        from .tool_calls import ExactValues

        chat.parsing.tool_parser_dict = {index: ExactValues() for index in range(chat.parsing.num_choices)}
