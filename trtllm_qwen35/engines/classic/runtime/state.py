"""The recurrent state of the linear-attention layers. Nothing else of ours touches the host's Mamba cache."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tensorrt_llm._torch.modules.mamba import PAD_SLOT_ID
from tensorrt_llm._torch.pyexecutor.mamba_cache_manager import MambaCacheManager
from torch import Tensor

from ....findings import refusal, size
from ....hosts.patching import Wrapper, wrap_instance
from ....hosts.source import host_source
from ....layers.fused import delta_rule
from ....layers.fused.delta_rule import Updates
from ....planning.state import StateSpec
from .speculation.replay import Replay

Pools = tuple[Tensor, Tensor]
"""The convolution's windows and the recurrent states, with a row for each slot."""
Snapshot = tuple[Tensor, Tensor]
"""One sequence's convolution and recurrent states, each with a row for each layer."""


def _pinned(count: int, nbytes: int) -> Tensor:
    try:
        return torch.empty(count, nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
    except RuntimeError as cause:
        message = f"{size(count * nbytes)} of the CPU's memory could not be pinned for prefix reuse"
        fix = "set TRTLLM_QWEN35_SNAPSHOT_GIB lower, or set kv_cache_config.enable_block_reuse to false"
        raise refusal("out-of-memory", message, fix) from cause


def pinned_snapshots(spec: StateSpec, slabs: Sequence[int]) -> list[Snapshot]:
    """`slabs` says how many snapshots each allocation holds."""
    snapshots = []
    for count in slabs:
        for row in _pinned(count, spec.nbytes):
            recurrent, conv = row.split((spec.nbytes - spec.conv_bytes, spec.conv_bytes))
            conv = conv.view(getattr(torch, spec.conv_dtype)).view(spec.layers, *spec.conv_shape)
            recurrent = recurrent.view(getattr(torch, spec.dtype)).view(spec.layers, *spec.recurrent_shape)
            snapshots.append((conv, recurrent))
    return snapshots


def _joined(views: Sequence[Tensor]) -> Tensor:
    first = views[0]
    joined = first.as_strided((len(views), *first.shape), (first.numel(), *first.stride()))
    has_moved = any(view.data_ptr() != own.data_ptr() for view, own in zip(views, joined, strict=True))
    if not first.is_contiguous() or has_moved:
        raise ValueError("the layers' states do not lie one after another")
    return joined


class RecurrentState:
    """The layers reach the host's cache through this. The host builds two caches, and each gets one."""

    replay: Replay

    def __init__(
        self, cache: Any, spec: StateSpec, layers: Sequence[Any], snapshots: Sequence[Snapshot]
    ) -> None:
        self._cache, self.spec, self._layers, self.snapshots = cache, spec, list(layers), snapshots
        source = host_source("_torch/models/modeling_qwen3_next.py")
        self._host_asks_the_cache = bool(re.search(r"get_state_indices\(\s*\)", source))
        for layer in layers:
            layer.state = self
        wrap_instance(
            cache, "MambaCacheManager.reorder_state_indices_when_padding_requests", self._skip_padding
        )

    def _skip_padding(self, _original: Any, request_size: int, padding_size: int) -> None:
        """Host fault: short of free slots, it gives a CUDA graph's padding rows other requests' slots.

        Such a request is outside the batch, and may be between two chunks of its prompt. We give the rows
        `PAD_SLOT_ID`, which both decode kernels skip.
        """
        self._cache.get_state_indices()[request_size : request_size + padding_size].fill_(PAD_SLOT_ID)

    def slots(self, mamba_metadata: Any) -> Tensor:
        """Returns the slot of each request in the batch, from where the host's own layer reads them.

        From 1.3.0rc4 the metadata has `state_indices` too, but only the compiled cache fills them.
        """
        from_cache = self._host_asks_the_cache and not getattr(self._cache, "_use_cpp", False)
        return self._cache.get_state_indices() if from_cache else mamba_metadata.state_indices

    def reorder(self, scheduled: Any) -> None:
        """The host lists the batch's slots by position, so a batch whose order changed needs a new list."""
        MambaCacheManager.prepare_resources(self._cache, scheduled)

    def of_layer(self, layer: Any) -> Pools:
        return self._cache.get_conv_states(layer.layer_idx), self._cache.get_ssm_states(layer.layer_idx)

    def begin_prefill(self, layer: Any, mamba_metadata: Any, prompts: int) -> Tensor | None:
        """Returns the state that each prompt's chunk starts from, or None if all of them start from zero."""
        if mamba_metadata.use_initial_states:
            states = self.of_layer(layer)[1][self.slots(mamba_metadata)[:prompts]]
            return torch.where(mamba_metadata.has_initial_states[:prompts, None, None, None], states, 0)
        # Host fault, after 1.2.0rc1: these flags outlive the chunked step that set them, and a
        # new prompt's convolution would then start from another request's history.
        mamba_metadata.has_initial_states[:prompts].zero_()
        return None

    def _live_and_kept(self, request_id: int, row: int) -> Iterator[tuple[Tensor, Tensor]]:
        """A slot's layers do not lie together in the host's cache, so each is copied by itself."""
        slot = self._cache.mamba_cache_index[request_id]
        for index, layer in enumerate(self._layers):
            for live, kept in zip(self.of_layer(layer), self.snapshots[row], strict=True):
                yield live[slot], kept[index]

    @torch.inference_mode()
    def save(self, request_id: int, row: int) -> None:
        """Copies are queued on the current stream, which the host orders with its steps."""
        for live, kept in self._live_and_kept(request_id, row):
            kept.copy_(live, non_blocking=True)

    @torch.inference_mode()
    def restore(self, request_id: int, row: int) -> None:
        for live, kept in self._live_and_kept(request_id, row):
            live.copy_(kept, non_blocking=True)

    def allow_drafts(self, sequences: int, tokens: int) -> None:
        """Allocates the replay buffers. `tokens` counts a request's last token and its draft tokens."""
        self.replay = Replay(self.spec, sequences, tokens, self.of_layer(self._layers[0])[0])
        # The host would commit from a copy of the state for each draft token.
        wrap_instance(self._cache, "MambaHybridCacheManager.update_mamba_states", lambda *_, **__: None)

    def verify(self, layer: Any, mixed_qkv: Tensor, a: Tensor, b: Tensor, slots: Tensor) -> Tensor:
        index = self._layers.index(layer)
        return self.replay.verify(index, layer, *self.of_layer(layer), mixed_qkv, a, b, slots)

    def updates_of(self, layer: Any) -> Updates:
        return self.replay.updates(self._layers.index(layer))

    def of_all_layers(self) -> Pools:
        """The host allocates each pool as one tensor for all layers, but gives out only views of it."""
        windows, states = (_joined(views) for views in zip(*map(self.of_layer, self._layers), strict=True))
        return windows, states

    def commit(self, accepted: Tensor) -> None:
        if self._layers[0].is_fused:
            delta_rule.commit(self.spec, *self.of_all_layers(), self.replay.updates(slice(None)), accepted)
        else:
            self.replay.commit(accepted, [self.of_layer(layer) for layer in self._layers])

    def after_each_step(self, wrapper: Wrapper) -> None:
        wrap_instance(self._cache, "MambaHybridCacheManager.update_resources", wrapper)
