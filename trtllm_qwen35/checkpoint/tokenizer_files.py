"""What the tokenizer's files say, read without Transformers."""

from pathlib import Path

from .chat_template import find_template
from .files import Json, read_optional_json

CONFIG = "tokenizer_config.json"
_ONLY_IN_TRANSFORMERS_5 = ("TokenizersBackend", "Qwen3_5Tokenizer", "Qwen3_5TokenizerFast")
_END_OF_TURN = "<|im_end|>"


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json"))


def portable_config(saved: Json) -> Json:
    """The same tokenizer for Transformers 4 and 5. A config that both load is returned as it is."""
    config = dict(saved)
    if config.get("tokenizer_class") in _ONLY_IN_TRANSFORMERS_5:
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        # Transformers 4 would add token types.
        config.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if isinstance(config.get("extra_special_tokens"), list):  # Transformers 4 expects a map of names here.
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
        if named := config.pop("model_specific_special_tokens", None):
            config["extra_special_tokens"] = named
    return config


def names_qwen2(folder: Path, config: Json) -> bool:
    """Whether the config names `Qwen2Tokenizer`, as Qwen's own do, beside a tokenizer.json.

    Transformers 5 then prefers that class's rule for splitting words to tokenizer.json's, unless it knows
    better for the model's type, which it does only for the multimodal ones.
    """
    is_named = str(config.get("tokenizer_class")).startswith("Qwen2Tokenizer")
    return is_named and (folder / "tokenizer.json").is_file()


def as_its_file_says(folder: Path, config: Json) -> Json:
    """Returns the config with a tokenizer class that follows tokenizer.json and has no rules of its own."""
    if not names_qwen2(folder, config):
        return config
    inputs = {"model_input_names": ["input_ids", "attention_mask"]}
    return inputs | config | {"tokenizer_class": "PreTrainedTokenizerFast"}


def end_token_ids(folder: Path, tokenizer: Json | None = None) -> list[int]:
    """The tokenizer's end token, and the token with which its chat template ends a turn.

    `tokenizer` is the content of tokenizer.json, for a caller that has read it.
    """
    config = read_optional_json(folder / CONFIG)
    end = config.get("eos_token")
    wanted = [end.get("content") if isinstance(end, dict) else end]
    if _END_OF_TURN in (find_template(folder) or ""):
        wanted.append(_END_OF_TURN)
    added = (tokenizer or read_optional_json(folder / "tokenizer.json")).get("added_tokens")
    if not isinstance(added, list):
        listed = config.get("added_tokens_decoder")
        pairs = listed.items() if isinstance(listed, dict) else ()
        added = [token | {"id": int(id_)} for id_, token in pairs if id_.isdecimal() and type(token) is dict]
    tokens = [token for token in added if isinstance(token, dict) and type(token.get("id")) is int]
    return [token["id"] for content in wanted for token in tokens if content == token.get("content")]
