"""Which prefixes have a snapshot of the recurrent state, and in which row of the pool.

Every rank keeps its own index and must decide alike, so nothing here depends on time or on `hash()`.
"""

import array
import hashlib
from collections import OrderedDict
from dataclasses import dataclass, field

from .turns import Turns

INTERVAL = 8192
"""A long prompt also gets a snapshot at the first end of a chunk this many tokens after its last one."""
# A snapshot costs a step and a copy, so it must save at least this many tokens. The shorter distance is for
# a conversation that has already come back once.
LEAST_SAVING, LEAST_SAVING_IN_A_CONVERSATION = 256, 64
_REMEMBERED_BLOCKS = 1 << 16


@dataclass
class Prefixes:
    """A prompt that is being read. Every length is a multiple of the block's size."""

    keys: dict[int, bytes]
    """The name of each prefix, by its length. The whole prompt has none: its last token must be computed."""
    turns: Turns
    latest: int = 0
    """The length of the snapshot that the prompt started from, or took last."""
    wanted: list[int] = field(default_factory=list)


class SnapshotIndex:
    def __init__(self, capacity: int, block: int) -> None:
        self._capacity, self.block = capacity, block
        self.clear()

    def clear(self) -> None:
        self._rows: OrderedDict[bytes, int] = OrderedDict()  # The first one is evicted next.
        self._free_rows = list(reversed(range(self._capacity)))
        self._seen: OrderedDict[bytes, None] = OrderedDict()
        self._turn_ends: set[bytes] = set()

    def __len__(self) -> int:
        return len(self._rows)

    def prefixes(self, tokens: list[int], turns: Turns, owner: object) -> Prefixes:
        """Prompts share snapshots only if their owners, such as a cache salt, have the same `repr`."""
        key, keys = hashlib.blake2b(repr(owner).encode(), digest_size=16).digest(), {}
        for end in range(self.block, len(tokens), self.block):
            content = array.array("q", tokens[end - self.block : end]).tobytes()
            key = keys[end] = hashlib.blake2b(key + content, digest_size=16).digest()
        return Prefixes(keys, Turns(*(place - place % self.block for place in turns)))

    def deepest(self, prompt: Prefixes, at_most: int | None = None) -> int:
        """Returns the length of the prompt's longest prefix that has a snapshot, or 0."""
        held = (length for length, key in reversed(prompt.keys.items()) if key in self._rows)
        return next((length for length in held if at_most is None or length <= at_most), 0)

    def row(self, prompt: Prefixes, length: int) -> int:
        return self._rows[prompt.keys[length]]

    def forget_beyond(self, prompt: Prefixes, length: int) -> None:
        """Drops the snapshots of the prompt's longer prefixes, whose keys and values are gone."""
        for key in (key for end, key in prompt.keys.items() if end > length and key in self._rows):
            self._drop(key)

    def forget_others(self, prompt: Prefixes) -> None:
        """Drops every snapshot that is not of one of the prompt's prefixes."""
        own = set(prompt.keys.values())
        for key in [key for key in self._rows if key not in own]:
            self._drop(key)

    def _drop(self, key: bytes) -> None:
        self._free_rows.append(self._rows.pop(key))
        self._turn_ends.discard(key)

    def _branch_point(self, prompt: Prefixes) -> int:
        """Returns the length of the longest prefix that an earlier prompt had too, and remembers this one."""
        length = next((length for length, key in reversed(prompt.keys.items()) if key in self._seen), 0)
        for key in reversed(prompt.keys.values()):
            self._seen[key] = None
            self._seen.move_to_end(key)
        while len(self._seen) > _REMEMBERED_BLOCKS:
            self._seen.popitem(last=False)
        return length

    def _anchors(self, prompt: Prefixes) -> set[int]:
        """A tool loop never starts from these snapshots, but the next user message or conversation will."""
        places = prompt.turns.system_end, prompt.turns.first_reply_to_user
        return {self.deepest(prompt, place) for place in places} - {0}

    def begin(self, prompt: Prefixes, start: int) -> None:
        """Chooses where a prompt that is read from `start` on takes its snapshots."""
        prompt.latest = previous = start
        for length in sorted({start, *self._anchors(prompt)} - {0}, reverse=True):
            self._rows.move_to_end(prompt.keys[length])
        for length in sorted({*prompt.turns, self._branch_point(prompt)}):
            is_near_enough = previous and length in prompt.turns
            if length - previous >= (LEAST_SAVING_IN_A_CONVERSATION if is_near_enough else LEAST_SAVING):
                prompt.wanted.append(previous := length)

    def chunk_end(self, prompt: Prefixes, start: int, end: int) -> int:
        """Only a chunk's end has a state, so a chunk stops at the first place that needs a snapshot."""
        inside = (length for length in prompt.wanted if start < length < end)
        return next((length for length in inside if prompt.keys[length] not in self._rows), end)

    def wants(self, prompt: Prefixes, length: int) -> bool:
        is_due = length - prompt.latest >= INTERVAL
        return length in prompt.keys and length > prompt.latest and (length in prompt.wanted or is_due)

    def claim(self, prompt: Prefixes, length: int) -> int:
        """Returns the row that the state after `length` tokens is to be copied to. A full pool evicts."""
        key, earlier, prompt.latest = prompt.keys[length], prompt.keys.get(prompt.latest), length
        if key not in self._rows:
            if not self._free_rows:
                self._drop(next(iter(self._rows)))
            self._rows[key] = self._free_rows.pop()
            if length == prompt.turns.last_reply:
                self._turn_ends.add(key)
        # A snapshot at an interval is the first to go, or one long prompt would empty the pool.
        self._rows.move_to_end(key, last=length in prompt.wanted)
        if earlier in self._turn_ends and earlier not in map(prompt.keys.get, self._anchors(prompt)):
            self._rows.move_to_end(earlier, last=False)  # The conversation has moved past it.
        return self._rows[key]
