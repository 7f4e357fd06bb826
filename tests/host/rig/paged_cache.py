"""The native half of `KVCacheManager` for AutoDeploy, whose attention finds its way through the pages."""

import torch

from .kv_cache import NativeManager, torch_dtype


class PagedPool(NativeManager):
    def __init__(self, *, num_kv_heads_per_layer, size_per_head, tokens_per_block, dtype, **sizes):
        super().__init__(tokens_per_block, **sizes)
        # Per layer: [page, key or value, a page's numbers].
        self.layers = [
            torch.empty(
                self.max_num_blocks, 2, n * tokens_per_block * size_per_head, dtype=torch_dtype(dtype)
            )
            for n in num_kv_heads_per_layer
        ]
        self._free = list(range(self.max_num_blocks))
        self._pages = {}

    def _grow(self, request_id, held, tokens):
        """From the end, so that a page's number is not its place in the sequence."""
        pages = self._pages.setdefault(request_id, [])
        while len(pages) < self._blocks(tokens):
            pages.append(self._free.pop())

    def _release(self, request_id):
        self._free.extend(self._pages.pop(request_id))

    def get_cache_block_ids(self, request_id, window_size):
        return [list(self._pages[request_id])]
