"""Turns a reply's tokens into text, one at a time, and finds its stop strings."""

from tokenizers.decoders import DecodeStream

from ..sampling.vocabulary import Vocabulary
from .fields import GenerationFields
from .markers import first_marker, settled_length

# The stream decodes again all the tokens since the last whole character. After this many, we take them not to
# be text.
_MOST_UNDECODED = 64


class Detokenizer:
    """Returns only final text. It holds back half a character, and what may begin a stop string."""

    def __init__(self, vocabulary: Vocabulary, request: GenerationFields) -> None:
        self._vocabulary, self._request = vocabulary, request
        self._skipped = vocabulary.special if request.skip_special_tokens else frozenset()
        self._stream = DecodeStream(skip_special_tokens=False)
        self._undecoded: list[int] = []
        self._held = ""
        self.stop_string: str | None = None

    def _give_up_decoding(self) -> str:
        text = self._vocabulary.decode(self._undecoded)
        self._stream, self._undecoded = DecodeStream(skip_special_tokens=False), []
        return text

    def _decode(self, token: int) -> str:
        if token in self._skipped:
            return ""
        if text := self._stream.step(self._vocabulary.tokenizer, token):
            self._undecoded.clear()
            return text
        self._undecoded.append(token)
        return self._give_up_decoding() if len(self._undecoded) == _MOST_UNDECODED else ""

    def _until_stop(self, new_text: str, may_stop: bool) -> str:
        text, stops = self._held + new_text, self._request.stop
        if may_stop and (found := first_marker(text, stops)):
            start, self.stop_string = found
            self._held = ""
            return text[:start] + (self.stop_string if self._request.include_stop_str_in_output else "")
        length = settled_length(text, stops)
        self._held = text[length:]
        return text[:length]

    def add(self, token: int, may_stop: bool) -> str:
        text = self._decode(token)
        return self._until_stop(text, may_stop) if self._request.stop else text

    def finish(self, may_stop: bool) -> str:
        """Returns what was held back."""
        if self.stop_string:
            return ""
        return self._until_stop(self._give_up_decoding(), may_stop) + self._held
