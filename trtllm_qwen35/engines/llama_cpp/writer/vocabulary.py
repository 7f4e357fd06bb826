"""The tokenizer, the chat template and the stop tokens, as a GGUF file holds them."""

from collections.abc import Iterator

from gguf import GGUFValueType, GGUFWriter, Keys, TokenType

from ....checkpoint import Checkpoint
from ....checkpoint.chat_template import find_template
from ....checkpoint.files import Json, read_json
from ....checkpoint.tokenizer_files import end_token_ids
from ....findings import Finding, Qwen35Error, refusal, warning

_FILE = "tokenizer.json"
_FIX = f"copy {_FILE} from the model that this one was made from"
# llama.cpp has each rule for splitting words built in, under a name.
_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?LETTERS+|\p{N}| ?[^\sOTHERS]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_WORD_RULES = {
    _SPLIT.replace("LETTERS", r"[\p{L}\p{M}]").replace("OTHERS", r"\p{L}\p{M}\p{N}"): "qwen35",
    _SPLIT.replace("LETTERS", r"\p{L}").replace("OTHERS", r"\p{L}\p{N}"): "qwen2",
}
# The key is required and GGUF's writer takes no empty list. No text gives these two symbols.
_NO_MERGES = ["[none] [none]"]


def _word_rule(splitter: Json) -> str | None:
    *splits, last = splitter.get("pretokenizers", [splitter])
    if last["type"] != "ByteLevel" or last.get("add_prefix_space"):
        return None
    if last.get("use_regex", True):
        return None if splits else "gpt-2"
    return _WORD_RULES.get(splits[0]["pattern"].get("Regex")) if len(splits) == 1 else None


def _add_tokens(writer: GGUFWriter, tokenizer: Json, count: int) -> None:
    """The embedding has more rows than the tokenizer has tokens, and llama.cpp wants a token for each."""
    tokens, types = [""] * count, [int(TokenType.NORMAL)] * count
    for text, index in tokenizer["model"]["vocab"].items():
        tokens[index] = text
    for token in tokenizer.get("added_tokens", ()):
        tokens[token["id"]] = token["content"]
        types[token["id"]] = TokenType.CONTROL if token.get("special") else TokenType.USER_DEFINED
    for index in [index for index, text in enumerate(tokens) if not text]:
        tokens[index], types[index] = f"[PAD{index}]", TokenType.UNUSED
    merges = tokenizer["model"]["merges"]
    if merges and not isinstance(merges[0], str):  # newer files hold pairs
        merges = list(map(" ".join, merges))
    for key, items, item_type in (
        (Keys.Tokenizer.LIST, tokens, GGUFValueType.STRING),
        (Keys.Tokenizer.TOKEN_TYPE, types, GGUFValueType.INT32),
        (Keys.Tokenizer.MERGES, merges or _NO_MERGES, GGUFValueType.STRING),
    ):
        writer.add_key_value(key, items, GGUFValueType.ARRAY, item_type)


def _unfit(checkpoint: Checkpoint, what: str) -> Qwen35Error:
    message = f"a GGUF file needs the tokenizer, and {what}"
    return refusal("tokenizer-unreadable", message, _FIX, checkpoint.folder)


def add_vocabulary(writer: GGUFWriter, checkpoint: Checkpoint) -> Iterator[Finding]:
    if not (checkpoint.folder / _FILE).is_file():
        raise _unfit(checkpoint, f"the checkpoint has no {_FILE}")
    tokenizer = read_json(checkpoint.folder / _FILE)
    try:
        rule = _word_rule(tokenizer["pre_tokenizer"])
        _add_tokens(writer, tokenizer, checkpoint.config.vocab_size)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise _unfit(checkpoint, f"{_FILE} holds no byte-level BPE that fits this model") from None
    if rule is None:
        raise _unfit(checkpoint, f"llama.cpp lacks the rule by which {_FILE} splits words")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(rule)
    writer.add_add_bos_token(False)

    slots = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    named = dict.fromkeys((*end_token_ids(checkpoint.folder, tokenizer), *checkpoint.configured_stops))
    stops = [token for token in named if token < checkpoint.config.vocab_size]
    for add, token in zip(slots, stops, strict=False):
        add(token)
    if stops:  # Without this, llama.cpp takes GPT-2's token 11 for the start of a text.
        writer.add_bos_token_id(stops[-1])
    if left := stops[len(slots) :]:
        message = f"a GGUF file holds {len(slots)} stop tokens, so {left} are left out"
        yield warning("not-converted", message, "send their text as `stop` in each request")
    if template := find_template(checkpoint.folder):
        writer.add_chat_template(template)
    else:
        fix = "copy chat_template.jinja from the model that this one was made from"
        yield warning("template-missing", "there is no chat template, so llama.cpp uses ChatML", fix)
