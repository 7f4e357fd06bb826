"""The native half of `KVCacheManager`."""

import heapq
import types
import weakref

import torch

from . import hooks, stubs
from .block_tree import BlockTree
from .config import settings
from .kernel import FP8, on_the_device

_DTYPES = {"FLOAT": torch.float32, "HALF": torch.float16, "BF16": torch.bfloat16, "FP8": FP8}
_pools = weakref.WeakValueDictionary()


def pool_at(pointers):
    return _pools[int(pointers[0, 0])]


def torch_dtype(dtype):
    if dtype.__name__ not in _DTYPES:
        raise NotImplementedError(f"the rig has no {dtype.__name__} KV cache")
    return _DTYPES[dtype.__name__]


class NativeManager:
    """Gives each sequence its blocks. A subclass finds their memory."""

    num_pools = 1
    cross_kv = is_variable_window = False

    def __init__(
        self,
        tokens_per_block,
        *,
        max_sequence_length,
        blocks_per_window,
        enable_block_reuse=False,
        enable_partial_reuse=True,
        **_,
    ):
        self.may_reuse_part_of_a_block = enable_partial_reuse  # The rig never does.
        self.tokens_per_block, self.enable_block_reuse = tokens_per_block, enable_block_reuse
        self.max_blocks_per_seq = self._blocks(max_sequence_length)
        self.max_num_blocks = sum(primary for primary, _ in blocks_per_window.values())
        self._window = max(blocks_per_window)
        self._is_sliding = self._window < max_sequence_length
        self.tree = BlockTree(self.max_num_blocks, tokens_per_block, self._allocated, self._discarded)
        self.lengths, self.blocks, self.layers = {}, {}, []

    def _allocated(self, block):
        pass

    def _discarded(self, block):
        pass

    def _grow(self, request_id, held, tokens):
        pass

    def _release(self, request_id):
        pass

    def _blocks(self, tokens):
        return -(-tokens // self.tokens_per_block)

    @property
    def free_num_blocks(self):
        return self.tree.free

    def get_kv_cache_stats(self):
        return types.SimpleNamespace(
            max_num_blocks=self.max_num_blocks,
            free_num_blocks=self.free_num_blocks,
            num_free_blocks_per_window_size={self._window: self.free_num_blocks},
            allocated_bytes=0,
        )

    def _published_blocks(self, request, length):
        return self.tree.match(self.tree.keys(request, length)) if self.enable_block_reuse else []

    def _missing_blocks(self, request, tokens):
        if request.request_id in self.blocks:
            return max(self._blocks(tokens) - len(self.blocks[request.request_id]), 0)
        expects = self._published_blocks(request, request.prompt_len) if settings.expects_reuse else ()
        return self._blocks(tokens) - len(expects)

    def get_remaining_blocks_to_completion(self, request, window_size=None):
        return self._missing_blocks(request, min(request.prompt_len + request.max_new_tokens, self._window))

    def get_needed_blocks_one_step(self, request):
        if request.is_context_init_state:
            return self._missing_blocks(request, request.prompt_len + request.num_draft_tokens)
        return self._missing_blocks(request, self.lengths[request.request_id] + 1 + request.num_draft_tokens)

    def find_new_context_block(self, request):
        """A prompt's tokens up to the end of its first block that is not published, if it has one."""
        end = (len(self._published_blocks(request, request.prompt_len)) + 1) * self.tokens_per_block
        return (
            tuple(request.get_tokens(0)[:end])
            if self.enable_block_reuse and end <= request.prompt_len
            else None
        )

    def reserve(self, request_id, tokens):
        held, blocks = self.lengths[request_id], self.blocks[request_id]
        if tokens > held:
            while len(blocks) < self._blocks(tokens):
                blocks.append(self.tree.allocate())
            self._grow(request_id, held, tokens)
            self.lengths[request_id] = tokens

    def add_sequence(self, request_id, tokens, beam_width, request):
        if request_id in self.lengths:
            raise RuntimeError(f"the KV cache already has sequence {request_id}")
        found = [self.tree.hold(block) for block in self._published_blocks(request, tokens - 1)]
        reused = len(found) * self.tokens_per_block
        self.lengths[request_id], self.blocks[request_id] = reused, found
        self.reserve(request_id, tokens)
        if self.enable_block_reuse:
            request._set_prepopulated_prompt_len(reused, self.tokens_per_block)

    def add_token(self, request_id):
        self.reserve(request_id, self.lengths[request_id] + 1)

    def rewind_kv_cache(self, request_id, tokens):
        if request_id not in self.lengths:
            return
        self.lengths[request_id] -= tokens
        while len(self.blocks[request_id]) > self._blocks(self.lengths[request_id]):
            self.tree.release(self.blocks[request_id].pop(), is_rewound=True)

    def store_blocks_for_reuse(self, request_id, request, pin_blocks):
        """Publishes all of the request's tokens but the last."""
        self.tree.publish(self.tree.keys(request, request.get_num_tokens(0) - 1), self.blocks[request_id])

    def _store_unless_dummy(self, request):
        if self.enable_block_reuse and not request.is_dummy_request and request.request_id in self.blocks:
            NativeManager.store_blocks_for_reuse(self, request.request_id, request, False)

    def store_context_blocks(self, request):
        """It publishes the whole prompt after any of its chunks, unless the pool is small."""
        if not self._is_sliding:
            self._store_unless_dummy(request)

    def remove_sequence(self, request_id, request, pin_blocks):
        """A request that is cancelled before its first step has no sequence."""
        self._store_unless_dummy(request)
        if self.lengths.pop(request_id, None) is not None:
            for block in reversed(self.blocks.pop(request_id)):
                self.tree.release(block)
            self._release(request_id)

    def reset_reuse_state(self):
        self.tree.unpublish_all()

    def get_primary_pool_data(self, layer):
        return self.layers[layer]

    def get_block_pool_pointers(self):
        return torch.tensor([[id(self), 0]])

    def get_block_scale_pool_pointers(self):
        return torch.empty(0)

    def get_layer_to_pool_mapping(self):
        return torch.tensor([[0, layer] for layer in range(len(self.layers))], dtype=torch.int32)

    def sync_transfer_manager_with_buffer_manager(self):
        pass

    def refresh_blocks(self):
        pass

    def allocate_pools(self, use_uvm):
        pass

    def release_pools(self):
        self.layers = []


def _room(present, needed):
    return present if needed <= present else max(needed, 2 * present)


class Pool(NativeManager):
    """The PyTorch backend's. With reuse a page holds a block. Without, it holds a sequence, and grows.

    Pages are made as they are needed, because the simulated GPU has more memory than this machine.
    """

    def __init__(self, *, num_kv_heads_per_layer, size_per_head, tokens_per_block, dtype, **sizes):
        super().__init__(tokens_per_block, **sizes)
        self.dtype = torch_dtype(dtype)
        stored = torch.float32 if self.dtype == FP8 and not settings.round_activations else self.dtype
        self._fixed = settings.capturable  # a real CUDA graph keeps the addresses
        pages = sizes["max_num_sequences"] + 1 if self._fixed else 0
        tokens = self.max_blocks_per_seq * tokens_per_block if self._fixed else 0
        if self.enable_block_reuse:
            pages, tokens = min(pages * self.max_blocks_per_seq, self.max_num_blocks), tokens_per_block
            if self._fixed:
                self.max_num_blocks, self.tree = (
                    pages,
                    BlockTree(pages, tokens, self._allocated, self._discarded),
                )
        with on_the_device():  # per layer: [page, key or value, token, head, dim]
            self.layers = [
                torch.zeros(pages, 2, tokens, n, size_per_head, dtype=stored) for n in num_kv_heads_per_layer
            ]
        self._pages, self._free_pages, self._blocks_by_page = {}, [], {}
        _pools[id(self)] = self

    def _take_page(self, owner):
        page = self._pages[owner] = heapq.heappop(self._free_pages) if self._free_pages else len(self._pages)
        self._blocks_by_page[page] = owner
        return page

    @torch.inference_mode(False)
    def _allocated(self, block):
        if not self.enable_block_reuse:
            return
        page = self._take_page(block)
        for i, old in enumerate(() if self._fixed else self.layers):
            if page >= len(old):
                self.layers[i] = old.new_empty(_room(len(old), page + 1), *old.shape[1:])
                self.layers[i][: len(old)] = old
            self.layers[i][page] = torch.nan

    def _discarded(self, block):
        if self.enable_block_reuse:
            heapq.heappush(self._free_pages, self._pages.pop(block))

    def is_published(self, page):
        return self.enable_block_reuse and self.tree.is_published(self._blocks_by_page[page])

    @torch.inference_mode()
    def _grow(self, request_id, held, tokens):
        """Only a sequence's own tokens are ever written, so that the rest takes no real memory."""
        if self.enable_block_reuse:
            return
        page = self._pages[request_id] if request_id in self._pages else self._take_page(request_id)
        for i, old in enumerate(() if self._fixed else self.layers):
            if page >= old.shape[0] or tokens > old.shape[2]:
                shape = (_room(old.shape[0], page + 1), 2, _room(old.shape[2], tokens), *old.shape[3:])
                self.layers[i] = old.new_empty(shape)
                for other, kept in self._pages.items():
                    if length := self.lengths[other]:
                        self.layers[i][kept, :, :length] = old[kept, :, :length]
            self.layers[i][page, :, held:tokens] = torch.nan

    def _release(self, request_id):
        if self.enable_block_reuse:
            return
        heapq.heappush(self._free_pages, self._pages.pop(request_id))
        if (
            not self._pages and not self._fixed
        ):  # The host's warm-up leaves many pages, and then reads them all.
            self.layers = [layer.new_empty(1, *layer.shape[1:]) for layer in self.layers]

    def _table(self, request_id):
        owners = self.blocks[request_id] if self.enable_block_reuse else [request_id]
        return [self._pages[owner] for owner in owners]

    def get_batch_cache_block_ids(self, request_ids, window_size):
        return [[self._table(request_id)] for request_id in request_ids]

    def copy_batch_block_offsets(self, offsets, request_ids, beam_width, first_row):
        for row, request_id in enumerate(request_ids, first_row):
            table = self._table(request_id)[: offsets.shape[-1]]
            offsets[0, row] = torch.tensor(table + table[:1] * (offsets.shape[-1] - len(table)))


def _expose_whole_slots(module):
    """The VANILLA backend uses a sequence's first block only, so that block must hold all of it."""
    paged_buffers = module.KVCacheManager.get_buffers

    def get_buffers(self, layer, **layout):
        if isinstance(self.impl, Pool):
            return self.impl.layers[self.layer_offsets[layer]]
        return paged_buffers(self, layer, **layout)

    module.KVCacheManager.get_buffers = get_buffers


def install():
    stubs.provide("tensorrt_llm.bindings.internal.batch_manager.KVCacheManager", Pool)
    hooks.after_import("tensorrt_llm._torch.pyexecutor.resource_manager", _expose_whole_slots)
