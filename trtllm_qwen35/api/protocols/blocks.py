"""The Responses and Messages routes send a reply as a row of blocks: reasoning, text and calls."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...checkpoint.files import Json
from ..reply import Delta
from ..reply_parser import Kind
from .exchange import Exchange, named_event


@dataclass
class Block:
    index: int
    kind: Kind
    name: str = ""
    """A call's function. Its text is its arguments."""
    parts: list[str] = field(default_factory=list)
    is_cut_short: bool = False

    @property
    def text(self) -> str:
        return "".join(self.parts)


class Blocks(Exchange):
    """A whole reply is made by following its stream, so the two can't differ."""

    blocks: list[Block]

    @abstractmethod
    def _opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _grew(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _ended(self, last: Delta) -> Iterator[Json]: ...

    @abstractmethod
    def _body(self, last: Delta) -> Json: ...

    def _event(self, data: Json) -> str:
        return named_event(data)

    def _open(self, kind: Kind, name: str = "") -> Iterator[Json]:
        if self.blocks:
            yield from self._closed(self.blocks[-1])
        self.blocks.append(Block(len(self.blocks), kind, name))
        yield from self._opened(self.blocks[-1])

    def _follow(self, delta: Delta) -> Iterator[Json]:
        for kind, text in delta.pieces:
            if kind is Kind.CALL:
                yield from self._open(kind, text)
                continue
            if kind is not Kind.ARGUMENTS and not (self.blocks and self.blocks[-1].kind is kind):
                yield from self._open(kind)
            self.blocks[-1].parts.append(text)
            yield from self._grew(self.blocks[-1], text)
        if delta.ending:
            if all(block.kind is Kind.REASONING for block in self.blocks):
                yield from self._open(Kind.CONTENT)
            self.blocks[-1].is_cut_short = delta.ending.reason == "length"
            yield from self._closed(self.blocks[-1])

    def events(self, delta: Delta) -> Iterator[str]:
        yield from map(self._event, self._follow(delta))
        if delta.ending:
            yield from map(self._event, self._ended(delta))

    def whole(self, replies: Sequence[Delta]) -> Json:
        (reply,) = replies
        list(self._follow(reply))
        return self._body(reply)
