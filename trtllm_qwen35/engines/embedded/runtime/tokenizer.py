"""A checkpoint's tokenizer, whose chat template runs under a time limit.

Transformers has a sandbox for templates, but would let one loop for ever.
"""

import functools
from pathlib import Path
from typing import Any

from ....checkpoint.chat_template import render
from ....hosts.adapters.tokenizer import load_tokenizer


def _apply_chat_template(tokenizer: Any, conversation: list[Any], **options: Any) -> Any:
    template = tokenizer.get_chat_template(options.pop("chat_template", None), options.get("tools"))
    defaults = {"tools": None, "documents": None, "add_generation_prompt": False}
    variables = {**defaults, **tokenizer.special_tokens_map, **options, "messages": conversation}
    text = render(template, variables, tokenizer.name_or_path)
    apply = type(tokenizer).apply_chat_template  # It handles the options about tokens and tensors.
    return apply(tokenizer, conversation, chat_template="{{ rendered }}", rendered=text, **options)


def open_tokenizer(folder: Path) -> Any:
    tokenizer = load_tokenizer(folder)
    tokenizer.apply_chat_template = functools.partial(_apply_chat_template, tokenizer)
    return tokenizer
