"""Tokenizers that Transformers 5 saved, under any Transformers."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ...checkpoint.downloads import broken_tokenizer_files
from ...checkpoint.files import first_line, read_optional_json
from ...checkpoint.tokenizer_files import CONFIG, has_tokenizer, names_qwen2
from ...findings import Qwen35Error, refusal


def load_tokenizer(folder: Path, **kwargs: Any) -> Any:
    """Never runs a checkpoint's code, unless `trust_remote_code` is passed."""
    if broken := next(broken_tokenizer_files(folder), None):
        if Path(broken.place).name in ("tokenizer.json", CONFIG):
            broken = replace(broken, code="tokenizer-unreadable")
        raise Qwen35Error(broken)
    tokenizer = _load(folder, kwargs)
    if isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = tokenizer.chat_template.removeprefix("\ufeff")
    return tokenizer


def _load(folder: Path, kwargs: dict[str, Any]) -> Any:
    import transformers
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    kwargs.setdefault("trust_remote_code", False)
    fix = "copy tokenizer.json, tokenizer_config.json and chat_template.jinja from the original model"
    # Transformers 5 would build an empty tokenizer, which turns every prompt into nothing.
    if not has_tokenizer(folder):
        raise refusal("tokenizer-unreadable", "the checkpoint has no tokenizer.json", fix, folder)
    try:
        rebuilds = hasattr(transformers, "TokenizersBackend")  # Transformers 4 follows tokenizer.json
        if rebuilds and names_qwen2(folder, read_optional_json(folder / CONFIG)):
            inputs = ["input_ids", "attention_mask"]
            return PreTrainedTokenizerFast.from_pretrained(folder, model_input_names=inputs, **kwargs)
        return AutoTokenizer.from_pretrained(folder, **kwargs)
    except Exception as first:
        # Transformers 4 lacks the class names that 5 writes, and expects `extra_special_tokens`
        # to be a map. tokenizer.json marks those tokens as special anyway.
        try:
            return PreTrainedTokenizerFast.from_pretrained(folder, **kwargs | {"extra_special_tokens": {}})
        except Exception:
            message = f"the tokenizer can't be loaded: {first_line(first)}"
            raise refusal("tokenizer-unreadable", message, fix, folder) from first
