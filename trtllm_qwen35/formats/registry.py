"""Finds the format of a module's tensors, or of a label."""

import struct
from collections.abc import Sequence

from .linear import Format, Leaves, Linear
from .stored import TensorInfo

FORMATS: list[Format] = []
BY_LABEL: dict[str, Format] = {}
ROLES: list[str] = []
_BY_WEIGHT: dict[str, dict[str, list[Format]]] = {}
"""The formats, by the weight's role and then by its dtype."""


def register(stored: Format) -> Format:
    FORMATS.append(stored)
    BY_LABEL.update(dict.fromkeys(stored.labels, stored))
    ROLES.extend(role for role in stored.roles if role not in ROLES)
    for role, dtype in stored.weights:
        _BY_WEIGHT.setdefault(role, {}).setdefault(dtype, []).append(stored)
    return stored


def _weight_and_candidates(leaves: Leaves) -> tuple[TensorInfo | None, Sequence[Format]]:
    for role, by_dtype in _BY_WEIGHT.items():
        if weight := leaves.get(role):
            return weight, by_dtype.get(weight.dtype, ())
    return None, ()


def recognise(name: str, rows: int, columns: int, leaves: Leaves) -> Linear | None:
    """The linear that `leaves` store, or None if they fit no format at this size."""
    _, candidates = _weight_and_candidates(leaves)
    for stored in candidates:
        if linear := stored.recognise(name, rows, columns, leaves):
            return linear
    return None


def recognise_any_size(name: str, leaves: Leaves) -> Linear | None:
    """Recognises a module that no config describes. Its scales fit only one way of unpacking it."""
    weight, _ = _weight_and_candidates(leaves)
    if weight is None or len(weight.shape) != 2:
        return None
    a, b = weight.shape
    sizes = [(a, b), (a, 2 * b), (2 * a, b), (a, 8 * b), (8 * b, a), (b, 8 * a), (b, 4 * a)]
    # Only this tensor tells compressed-tensors' INT8 from an INT4 of twice the width.
    if (shape := leaves.get("weight_shape")) and shape.leading_bytes() == struct.pack("<2q", a, 4 * b):
        sizes = [(a, 4 * b)]
    return next(filter(None, (recognise(name, rows, columns, leaves) for rows, columns in sizes)), None)


def absent_tensor(rows: int, leaves: Leaves) -> str | None:
    """Returns the role of a missing weight, or of a missing scale that the weight calls for, or None."""
    weight, candidates = _weight_and_candidates(leaves)
    if weight is None:
        return "weight"
    required = (role for stored in candidates for role in stored.required_roles(rows, leaves))
    return next((role for role in required if role not in leaves), None)
