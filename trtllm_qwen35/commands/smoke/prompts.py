"""Text to tokens and back, as the checkpoint's own tokenizer and chat template have it."""

from dataclasses import dataclass

from ...checkpoint import Checkpoint
from ...checkpoint.chat_template import render
from ...checkpoint.files import Json
from ...findings import refusal
from ...hosts.adapters.tokenizer import load_tokenizer
from . import texts

_SHORTEST_CHUNK = 128


def likely_chunks(longest: int) -> list[int]:
    return sorted({longest, *(2**n for n in range(longest.bit_length()) if 2**n >= _SHORTEST_CHUNK)})


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: tuple[int, ...]
    label: str
    is_turn: bool = False
    """Whether the prompt is a chat turn, whose reply has an end."""


class Prompter:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer, self._checkpoint = load_tokenizer(checkpoint.folder), checkpoint
        self.has_template = bool(self._tokenizer.chat_template)
        self.vocab_size = checkpoint.config.vocab_size
        stops = dict.fromkeys((*checkpoint.stop_token_ids, self._tokenizer.eos_token_id))
        self.stops = [token for token in stops if token is not None and token < self.vocab_size]

    def encode(self, text: str) -> tuple[int, ...]:
        ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if max(ids, default=0) >= self.vocab_size:
            message = f"the tokenizer gives token {max(ids)}, and the model has {self.vocab_size}"
            fix = "copy the tokenizer's files from the original model"
            raise refusal("tokenizer-mismatch", message, fix, self._checkpoint.folder)
        return tuple(ids)

    def decode(self, *ids: int, special: bool = True) -> str:
        return self._tokenizer.decode(
            ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )

    def render(self, messages: list[Json], tools: list[Json] | None = None, **settings: object) -> str:
        """Renders under a time limit. Transformers' own sandbox would let a template loop for ever."""
        variables = {"tools": tools, "documents": None, "add_generation_prompt": True, "messages": messages}
        variables |= self._tokenizer.special_tokens_map | settings
        return render(self._tokenizer.get_chat_template(None, tools), variables, self._checkpoint.folder)

    def plain(self, text: str) -> Prompt:
        return Prompt(text, self.encode(text), text[-60:])

    def turn(self, question: str) -> Prompt:
        """Thinking is off, so that a short reply has the answer. A base model gets bare text."""
        if not self.has_template:
            return self.plain(question)
        text = self.render([{"role": "user", "content": question}], enable_thinking=False)
        return Prompt(text, self.encode(text), question[-60:], is_turn=True)

    def short(self, question: str) -> list[Prompt]:
        return [*map(self.turn, (question, *texts.QUESTIONS)), *map(self.plain, texts.OPENINGS)]

    def further(self) -> list[Prompt]:
        """Open-ended prompts for a second round."""
        answers = (answer for _, answer in texts.CHATS)
        words = " ".join((*texts.PASSAGES, *answers, texts.journal(300))).split()
        return [self.plain(" ".join(words[start : start + 7])) for start in range(0, len(words) - 7, 7)]

    def long(self, longest: int) -> list[Prompt]:
        """Returns prefixes of one text, which the reference scores for the price of the longest.

        Each ends just past a likely size of a server's prefill chunks, where a lost state hurts most.
        """
        if not longest:
            return []
        ids = self.encode(texts.journal(longest // 10 + 1))
        ends = (size + past for size in likely_chunks(longest) for past in (1, 2, 4))
        return [self.plain(self.decode(*ids[:end])) for end in ends]
