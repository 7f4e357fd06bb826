"""Where we enter the host's `LLM` and its server. Those of other models are passed straight through."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from ...checkpoint.config import qwen3_5_folder
from ...hosts.options.values import Backend
from ...hosts.patching import wrap
from ...hosts.source import HOST
from . import replies
from .media_gate import Gate, parse_with_media, refuse_unseen_media


def _parse_messages(
    original: Callable[..., Any], messages: Any, config: Any, *args: Any, **kwargs: Any
) -> Any:
    gate = getattr(config, "_qwen35_gate", None)
    if gate is None:
        return original(messages, config, *args, **kwargs)
    parsed = parse_with_media(gate, lambda checked: original(checked, config, *args, **kwargs), messages)
    for turn, message in zip(parsed[0], messages, strict=True):
        if "reasoning_content" in message:  # Host fault: it drops this, which the template writes back.
            turn["reasoning_content"] = message["reasoning_content"]
    return parsed


def _start_server(original: Callable[..., Any], server: Any, *args: Any, **kwargs: Any) -> None:
    from .endpoints import replace_endpoints

    llm = args[0] if args else kwargs.get("generator", kwargs.get("llm"))  # later hosts renamed it
    gate = getattr(llm, "_qwen35_gate", None)
    if gate is not None and (tokens := getattr(llm, "_qwen35_tokens", None)):
        replace_endpoints(server, tokens.vocab_size)
    original(server, *args, **kwargs)
    if gate is not None and server.model_config is not None:
        server.model_config._qwen35_gate = gate


@functools.cache
def _adapt_server(module: Any) -> None:
    if hasattr(module, "parse_chat_messages_coroutines"):
        wrap(module.OpenAIServer, "__init__", _start_server)
        wrap(module, "parse_chat_messages_coroutines", _parse_messages)
        wrap(module.ChatPostprocArgs, "from_request", replies.remember_parsing)


def adopt(original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps the constructor of every `LLM`."""
    original(llm, *args, **kwargs)
    folder = qwen3_5_folder(getattr(llm, "_hf_model_dir", None) or llm.args.model)
    if folder is None:
        return
    llm._qwen35_gate = Gate(folder, Backend.PYTORCH if llm.args.backend == "pytorch" else Backend.AUTODEPLOY)
    # `trtllm-serve` has imported it by now. Other programs shouldn't pay for that import.
    if server := sys.modules.get(f"{HOST}.serve.openai_server"):
        _adapt_server(server)


def submit(original: Callable[..., Any], llm: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `generate_async`."""
    gate = getattr(llm, "_qwen35_gate", None)
    if gate is not None and isinstance(inputs, Mapping):
        refuse_unseen_media(gate, inputs)
        replies.fit_to_prompt(inputs, kwargs.get("sampling_params"), llm.tokenizer)
    return original(llm, inputs, *args, **kwargs)
