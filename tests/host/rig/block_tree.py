"""The blocks of the native KV cache: who holds each, which are published, and which goes next.

After `WindowBlockManager` and `LRUEvictionPolicy`, for whole blocks, one beam and one priority.
"""

import collections


class BlockTree:
    def __init__(self, capacity, tokens_per_block, on_allocate, on_discard):
        """`on_discard` hears of each block whose contents nobody can reach any more."""
        self.capacity, self._size = capacity, tokens_per_block
        self._on_allocate, self._on_discard = on_allocate, on_discard
        self._holders = collections.Counter()
        # Free blocks are taken in this order: the rewound, those never used, and the released.
        self._rewound, self._unused, self._released = [], iter(range(capacity)), collections.OrderedDict()
        self._children = collections.defaultdict(dict)  # The root is None.
        self._place = {}

    @property
    def free(self):
        return self.capacity - len(self._holders)

    def is_published(self, block):
        return block in self._place

    def keys(self, request, length):
        """The keys of the whole blocks among a request's first tokens."""
        tokens, owner = request.get_tokens(0), (request.cache_salt_id, request.lora_task_id)
        return [(owner, *tokens[end - self._size : end]) for end in range(self._size, length + 1, self._size)]

    def match(self, keys):
        blocks, block = [], None
        for key in keys:
            if (block := self._children[block].get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def hold(self, block):
        self._released.pop(block, None)
        self._holders[block] += 1
        return block

    def allocate(self):
        if not self.free:
            raise RuntimeError("the KV cache has no free block")
        block = self._rewound.pop() if self._rewound else next(self._unused, None)
        block = next(iter(self._released)) if block is None else block
        self._unpublish(block)
        self._on_allocate(block)
        return self.hold(block)

    def _unpublish(self, block):
        """Its descendants leave the tree with it."""
        pending = [block]
        while pending:
            block = pending.pop()
            if block in self._place:
                parent, key = self._place.pop(block)
                del self._children[parent][key]
                pending += self._children[block].values()
                if block not in self._holders:
                    self._on_discard(block)

    def publish(self, keys, blocks):
        """By reference, whether or not a block was ever computed. The first block under a key stays."""
        parent = None
        for key, block in zip(keys, blocks, strict=False):
            if key not in self._children[parent]:
                self._unpublish(block)
                self._children[parent][key], self._place[block] = block, (parent, key)
            parent = self._children[parent][key]

    def release(self, block, is_rewound=False):
        self._holders[block] -= 1
        if self._holders[block]:
            return
        del self._holders[block]
        if is_rewound:
            self._rewound.append(block)
        else:
            self._released[block] = None
        if not self.is_published(block):
            self._on_discard(block)

    def unpublish_all(self):
        for block in list(self._children[None].values()):
            self._unpublish(block)
