"""Describes a GPU to Humming on a machine that has none."""

import contextlib
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch


@dataclass(frozen=True)
class Card:
    name: str
    sm_count: int
    max_threads_per_sm: int
    max_smem_size_kb: int
    l2_cache_size_mb: int
    memory_bandwidth_gbps: int
    teraflops: int


CARDS = {
    75: Card("T4", 40, 1024, 64, 4, 320, 65),
    80: Card("A100", 108, 2048, 163, 40, 2039, 312),
    86: Card("RTX 3090", 82, 1536, 99, 6, 936, 71),
    89: Card("RTX 4090", 128, 1536, 99, 72, 1008, 165),
    90: Card("H100", 132, 2048, 227, 50, 3350, 989),
    100: Card("B200", 148, 2048, 227, 126, 8000, 2250),
    120: Card("RTX 5090", 170, 1536, 99, 96, 1792, 209),
}
_described = SimpleNamespace(
    index=0,
    is_ppu=False,
    max_threads_per_block=1024,
    max_registers_per_sm=1 << 16,
    default_smem_size=48 << 10,
    l1_cache_size=128 << 10,
    l1_cache_size_kb=128,
)


def describe(sm):
    """From now on, Humming takes every device for this GPU, the CPU included."""
    import humming.device

    card = CARDS[max(known for known in CARDS if known <= sm)]
    vars(_described).update(
        vars(card),
        sm_version=sm,
        sm_major=sm // 10,
        sm_minor=sm % 10,
        max_smem_size=card.max_smem_size_kb << 10,
        l2_cache_size=card.l2_cache_size_mb << 20,
        tensorcore_tops={"float16": card.teraflops, "bfloat16": card.teraflops},
    )
    humming.device._get_device_info_extension = lambda: SimpleNamespace(_DeviceInfo=lambda _index: _described)
    humming.device.DeviceInfo._instances[torch.device("cpu")] = humming.device.DeviceInfo(0)


@contextlib.contextmanager
def without_cuda():
    """The few calls to CUDA that Humming's Python makes."""
    with (
        mock.patch.object(torch.cuda, "current_device", lambda: 0),
        mock.patch.object(torch.cuda, "device", lambda _device: contextlib.nullcontext()),
        mock.patch.object(torch.Tensor, "cuda", lambda tensor: tensor),
    ):
        yield
