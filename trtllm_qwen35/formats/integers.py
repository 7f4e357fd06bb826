"""Integers packed into 32-bit words, as compressed-tensors, AutoAWQ, GPTQ and AutoRound each store them."""

import struct

from .linear import MODELOPT_ROLES, Format, Leaves, Linear, Quantizer, count_groups
from .stored import FLOATS, TensorInfo

RAW_ZEROS = "qzeros_v2"
"""Our name for a `qzeros` that holds the zero points themselves. GPTQ's own holds each less one."""
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
"""The nibble of an AutoAWQ word that holds each of its eight outputs."""
_COMPRESSED_ROLES = ("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape")
_TRANSPOSED_ROLES = ("qweight", "scales", "qzeros", RAW_ZEROS, "g_idx")


def is_reordered(linear: Linear) -> bool:
    """Whether a group's columns are scattered, as GPTQ's activation ordering leaves them."""
    if linear.group_index is None:
        return False
    groups = range(linear.columns // linear.group_size)
    in_order = b"".join(struct.pack("<i", group) * linear.group_size for group in groups)
    return linear.group_index.leading_bytes(linear.group_index.nbytes) != in_order


def zero_point_offset(linear: Linear) -> int:
    """Returns what to add to a packed word of stored zero points to get the true ones."""
    is_raw = linear.zero_point and linear.zero_point.name.endswith(RAW_ZEROS)
    if linear.quantizer is not Quantizer.GPTQ or is_raw:
        return 0
    return 0x11111111 if linear.format.bits == 4 else 0x01010101


def is_symmetric(linear: Linear) -> bool:
    """Whether every zero point is the middle code. GPTQ stores them even then."""
    if linear.zero_point is None:
        return True
    middle = 0x88 if linear.format.bits == 4 else 0x80
    stored = 0 if linear.zero_point.dtype == "I8" else middle - zero_point_offset(linear) % 256
    return not linear.zero_point.leading_bytes(linear.zero_point.nbytes).strip(bytes([stored]))


def _is_int32(tensor: TensorInfo | None, *shape: int) -> bool:
    return tensor is not None and tensor.dtype == "I32" and tensor.shape == shape


class Integers(Format):
    number_type = "int"
    roles: tuple[str, ...] = (*MODELOPT_ROLES, *_COMPRESSED_ROLES, *_TRANSPOSED_ROLES)
    grouped = True

    def _words(self, count: int) -> int:
        """How many 32-bit words hold this many values."""
        return -(-count * self.bits // 32)

    def in_words(self, name: str, rows: int, columns: int, leaves: Leaves) -> Linear | None:
        layout = self._awq_or_gptq if "qweight" in leaves else self._compressed
        return layout(name, rows, columns, leaves)

    def _compressed(self, name: str, rows: int, columns: int, leaves: Leaves) -> Linear | None:
        weight, scale = leaves["weight_packed"], leaves.get("weight_scale")
        zeros, order = leaves.get("weight_zero_point"), leaves.get("weight_g_idx")
        if scale is None or scale.dtype not in FLOATS or not count_groups(scale, rows, columns):
            return None
        if not _is_int32(weight, rows, self._words(columns)):
            return None
        if zeros and not _is_int32(zeros, self._words(rows), scale.shape[1]):
            return None
        if order and not _is_int32(order, columns):
            return None
        found = Linear(name, rows, columns, self, weight, scale, quantizer=Quantizer.COMPRESSED)
        return found._replace(zero_point=zeros, group_index=order, weight_shape=leaves.get("weight_shape"))

    def _awq_or_gptq(self, name: str, rows: int, columns: int, leaves: Leaves) -> Linear | None:
        """Both store the transposed weight, and pack it along different axes."""
        weight, scale = leaves["qweight"], leaves.get("scales")
        zeros, order = leaves.get("qzeros") or leaves.get(RAW_ZEROS), leaves.get("g_idx")
        groups = count_groups(scale, rows, columns, axis=0)
        if scale is None or scale.dtype not in FLOATS or not groups:
            return None
        if not _is_int32(zeros, groups, self._words(rows)):
            return None
        found = Linear(name, rows, columns, self, weight, scale, quantizer=Quantizer.AWQ, zero_point=zeros)
        if self.bits == 4 and _is_int32(weight, columns, self._words(rows)):
            return found
        if _is_int32(weight, self._words(columns), rows) and (order is None or _is_int32(order, columns)):
            return found._replace(quantizer=Quantizer.GPTQ, group_index=order)
        return None

    def required_roles(self, rows: int, leaves: Leaves) -> tuple[str, ...]:
        if "qweight" not in leaves:
            return ("weight_scale",)
        return ("scales",) if RAW_ZEROS in leaves else ("scales", "qzeros")
