"""Which of the embedded engine's GPUs has which layer."""

from collections.abc import Iterable, Sequence

WEIGHT_SHARE = 0.8
"""Weights may take this share of a GPU, beside activations and caches. It is an unmeasured estimate."""


def spread(fixed_bytes: int, layer_bytes: Sequence[int], free_bytes: Iterable[int]) -> list[int]:
    """Returns each layer's device, using as few devices as will do and filling them evenly.

    The first device also holds `fixed_bytes`.
    """
    total = fixed_bytes + sum(layer_bytes)
    used: list[int] = []
    for free in free_bytes:
        if not used or WEIGHT_SHARE * sum(used) < total:
            used.append(max(free, 1))
    device, filled, devices = 0, fixed_bytes, []
    for count in layer_bytes:
        while device + 1 < len(used) and (filled + count / 2) / total > sum(used[: device + 1]) / sum(used):
            device += 1
        devices.append(device)
        filled += count
    return devices
