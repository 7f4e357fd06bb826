"""The native half of `KVCacheManager`."""

import itertools
import types
import weakref

import torch

from . import hooks, stubs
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
    """Counts each sequence's blocks, for the scheduler. A subclass finds the memory, in `_grow`."""

    num_pools = 1
    cross_kv = enable_block_reuse = is_variable_window = False

    def __init__(self, tokens_per_block, *, max_sequence_length, blocks_per_window, **_):
        self.tokens_per_block = tokens_per_block
        self.max_blocks_per_seq = self._blocks(max_sequence_length)
        self.max_num_blocks = sum(primary for primary, _ in blocks_per_window.values())
        self._window = max(blocks_per_window)
        self.lengths = {}
        self.layers = []

    def _blocks(self, tokens):
        return -(-tokens // self.tokens_per_block)

    @property
    def free_num_blocks(self):
        return self.max_num_blocks - sum(map(self._blocks, list(self.lengths.values())))

    def get_kv_cache_stats(self):
        return types.SimpleNamespace(
            max_num_blocks=self.max_num_blocks,
            free_num_blocks=self.free_num_blocks,
            num_free_blocks_per_window_size={self._window: self.free_num_blocks},
            allocated_bytes=0,
        )

    def get_remaining_blocks_to_completion(self, request, window_size=None):
        longest = min(request.prompt_len + request.max_new_tokens, self._window)
        return max(self._blocks(longest) - self._blocks(self.lengths.get(request.request_id, 0)), 0)

    def reserve(self, request_id, tokens):
        held = self.lengths[request_id]
        if tokens > held:
            if self._blocks(tokens) - self._blocks(held) > self.free_num_blocks:
                raise RuntimeError("the KV cache has no free block")
            self._grow(request_id, held, tokens)
            self.lengths[request_id] = tokens

    def add_sequence(self, request_id, tokens, *args):
        if request_id in self.lengths:
            raise RuntimeError(f"the KV cache already has sequence {request_id}")
        self.lengths[request_id] = 0
        self.reserve(request_id, tokens)

    def add_token(self, request_id):
        self.reserve(request_id, self.lengths[request_id] + 1)

    def rewind_kv_cache(self, request_id, tokens):
        self.lengths[request_id] -= tokens

    def remove_sequence(self, request_id, *args):
        """A request that is cancelled before its first step has no sequence."""
        if self.lengths.pop(request_id, None) is not None:
            self._release(request_id)

    def get_primary_pool_data(self, layer):
        return self.layers[layer]

    def get_block_pool_pointers(self):
        return torch.tensor([[id(self), 0]])

    def get_block_scale_pool_pointers(self):
        return torch.empty(0)

    def get_layer_to_pool_mapping(self):
        return torch.tensor([[0, layer] for layer in range(len(self.layers))], dtype=torch.int32)

    def store_context_blocks(self, request):
        pass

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
    """The PyTorch backend's. There is no paging: a sequence has one slot, which grows."""

    def __init__(self, *, num_kv_heads_per_layer, size_per_head, tokens_per_block, dtype, **sizes):
        super().__init__(tokens_per_block, **sizes)
        self.dtype = torch_dtype(dtype)
        stored = torch.float32 if self.dtype == FP8 and not settings.round_activations else self.dtype
        self._fixed = settings.capturable  # a real CUDA graph keeps the addresses
        slots = sizes["max_num_sequences"] + 1 if self._fixed else 0
        tokens = self.max_blocks_per_seq * tokens_per_block if self._fixed else 0
        with on_the_device():  # per layer: [slot, key or value, token, head, dim]
            self.layers = [
                torch.zeros(slots, 2, tokens, n, size_per_head, dtype=stored) for n in num_kv_heads_per_layer
            ]
        self._slots = {}
        _pools[id(self)] = self

    @torch.inference_mode()
    def _grow(self, request_id, held, tokens):
        """Only a sequence's own tokens are ever written, so that the rest takes no real memory."""
        if request_id not in self._slots:
            taken = set(self._slots.values())
            self._slots[request_id] = next(slot for slot in itertools.count() if slot not in taken)
        if self._fixed:
            return
        slot = self._slots[request_id]
        for i, old in enumerate(self.layers):
            if slot >= old.shape[0] or tokens > old.shape[2]:
                shape = (_room(old.shape[0], slot + 1), 2, _room(old.shape[2], tokens), *old.shape[3:])
                self.layers[i] = old.new_empty(shape)
                for other, kept in self._slots.items():
                    if length := self.lengths[other]:
                        self.layers[i][kept, :, :length] = old[kept, :, :length]
            self.layers[i][slot, :, held:tokens] = torch.nan

    def _release(self, request_id):
        del self._slots[request_id]
        if (
            not self._slots and not self._fixed
        ):  # the host's warm-up leaves many slots, and then reads them all
            self.layers = [layer.new_empty(1, *layer.shape[1:]) for layer in self.layers]

    def get_batch_cache_block_ids(self, request_ids, window_size):
        return [[[self._slots[request_id]]] for request_id in request_ids]

    def copy_batch_block_offsets(self, offsets, request_ids, beam_width, first_row):
        for row, request_id in enumerate(request_ids, first_row):
            offsets[0, row] = self._slots[request_id]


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
