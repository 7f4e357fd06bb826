"""Each quantizer's packing of 4-bit integers, undone in NumPy."""

import numpy as np

from ....checkpoint.arrays import Arrays
from ....formats import Linear, Quantizer
from ....formats.integers import AWQ_ORDER, zero_point_offset
from .blocks import one_code_a_byte


def _nibbles(words: np.ndarray) -> np.ndarray:
    return one_code_a_byte(np.ascontiguousarray(words).view(np.uint8))


def _awq(words: np.ndarray) -> np.ndarray:
    return _nibbles(words).T.reshape(-1, 8, len(words))[:, AWQ_ORDER].reshape(-1, len(words))


def int4_codes(linear: Linear, weight: np.ndarray, rows: slice) -> np.ndarray:
    """Returns the codes of `rows`, from 0 to 15 and one to a byte. `rows` starts at a multiple of 8."""
    # ModelOpt stores two's complement, with an even row in the low nibble.
    if linear.quantizer is Quantizer.MODELOPT:
        pairs = weight[rows.start // 2 : rows.stop // 2] ^ 0x88
        return np.stack((pairs & 15, pairs >> 4), axis=1).reshape(-1, linear.columns)
    if linear.quantizer is Quantizer.AWQ:
        return _awq(weight[:, rows.start // 8 : -(-rows.stop // 8)])[: rows.stop - rows.start]
    return _nibbles(weight[:, rows].T if linear.quantizer is Quantizer.GPTQ else weight[rows])


def int4_grid(linear: Linear, arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """Returns the scales and the zero points, both float32 `[rows, groups]`."""
    assert linear.weight_scale is not None
    scales = arrays.floats(linear.weight_scale)
    if linear.quantizer in (Quantizer.AWQ, Quantizer.GPTQ):
        scales = np.ascontiguousarray(scales.T)
    if linear.zero_point is None:
        return scales, np.full_like(scales, 8)
    packed = arrays.raw(linear.zero_point)
    if linear.quantizer is Quantizer.AWQ:
        zeros = _awq(packed)
    else:  # compressed-tensors has the groups on the other axis
        words = packed + zero_point_offset(linear) if linear.quantizer is Quantizer.GPTQ else packed.T
        zeros = _nibbles(words).T
    return scales, np.ascontiguousarray(zeros[: linear.rows], np.float32)
