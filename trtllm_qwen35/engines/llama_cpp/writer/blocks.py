"""GGUF's block types, packed from codes and scales. Each function gives a row of bytes for each row."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cache

import numpy as np

_LARGEST_6_BIT = 63
# A mean over these two codes equals the mean over all sixteen, for any quadratic.
_TYPICAL_CODES = (7.5 - 21.25**0.5, 7.5 + 21.25**0.5)


@dataclass
class Rounding:
    """Sums the squares of the rounding errors and of the weights."""

    error: float = 0.0
    total: float = 0.0
    keeps_codes: bool = True

    def add(self, exact: np.ndarray, written: np.ndarray) -> None:
        difference = written - exact
        self.error += float(np.einsum("i,i", difference.ravel(), difference.ravel()))
        self.total += float(np.einsum("i,i", exact.ravel(), exact.ravel()))

    def add_grid(self, scales: np.ndarray, zeros: np.ndarray, steps: np.ndarray, lowest: np.ndarray) -> None:
        """Adds the error of writing `(code - zeros) * scales` as `code * steps + lowest`.

        It takes all codes to be equally common.
        """
        for code in _TYPICAL_CODES:
            self.add((code - zeros) * scales, code * steps.astype(np.float32) + lowest)

    @property
    def relative(self) -> float:
        """The RMS of the error over the RMS of the weights. It is not finite after an overflow."""
        return (self.error / self.total) ** 0.5 if self.total else self.error


def one_code_a_byte(pairs: np.ndarray) -> np.ndarray:
    """Unpacks 4-bit codes that are stored two to a byte, with the first in the low nibble."""
    wide = pairs.astype(np.uint16)
    wide |= wide << 4
    wide &= 0x0F0F
    return wide.view(np.uint8)


def _paired(codes: np.ndarray, run: int) -> np.ndarray:
    """GGUF puts the first half of each run of codes in the low nibbles, and the second in the high."""
    words = np.ascontiguousarray(codes).view(np.uint64).reshape(-1, 2, run // 16)
    paired = np.empty((len(words), run // 16), np.uint64)
    for column in range(run // 16):  # NumPy is slow along a short last axis
        np.bitwise_or(words[:, 0, column], words[:, 1, column] << np.uint64(4), out=paired[:, column])
    return paired


def _blocks(rows: int, count: int, *fields: np.ndarray) -> np.ndarray:
    """Returns the bytes of `count` blocks, each of which holds its share of every field in turn."""
    shares = [np.ascontiguousarray(field).reshape(count, -1) for field in fields]
    blocks = np.empty(count, [("", f"V{share[0].nbytes}") for share in shares])
    for name, share in zip(blocks.dtype.names or (), shares, strict=True):
        blocks[name] = share.view(blocks.dtype[name])[:, 0]
    return blocks.view(np.uint8).reshape(rows, -1)


def _half(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):  # `Rounding` reports the overflow.
        return values.astype(np.float16)


def _for_each(values: np.ndarray, count: int) -> np.ndarray:
    """Repeats each row's values so that the row has `count` of them."""
    return values if values.shape[1] == count else np.repeat(values, count // values.shape[1], axis=1)


def nvfp4(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Packs NVFP4 blocks with no rounding. `scales` has the bytes of the FP8 scales."""
    return _blocks(len(codes), codes.size // 64, _for_each(scales, codes.shape[1] // 16), _paired(codes, 16))


def q4_0(codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray, rounding: Rounding) -> np.ndarray:
    """`codes` and `zeros` run from 0 to 15. Here every zero point is 8."""
    steps = _half(scales)
    rounding.add(scales, steps.astype(np.float32))
    return _blocks(len(codes), codes.size // 32, _for_each(steps, codes.shape[1] // 32), _paired(codes, 32))


def q4_1(codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray, rounding: Rounding) -> np.ndarray:
    steps, count = _half(scales), codes.shape[1] // 32
    lowest = _half(-zeros * steps.astype(np.float32))
    rounding.add_grid(scales, zeros, steps, lowest)
    fields = _for_each(steps, count), _for_each(lowest, count), _paired(codes, 32)
    return _blocks(len(codes), codes.size // 32, *fields)


@cache
def _ratios() -> tuple[np.ndarray, np.ndarray]:
    """Returns a pair of 6-bit numbers for each distinct `a / (a + b)`, and the midpoints of those ratios."""
    numbers = range(_LARGEST_6_BIT + 1)
    shares = sorted({Fraction(a, a + b) for a in numbers for b in numbers if a + b})
    pairs = np.array([(share.numerator, share.denominator - share.numerator) for share in shares], np.uint8)
    values = np.array(shares, np.float32)
    return pairs, (values[1:] + values[:-1]) / 2


def _as_multiples(pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Approximates each pair of non-negative numbers as two 6-bit multiples of one float16 unit.

    Returns the multiples, the units, and the values that they give.
    """
    candidates, borders = _ratios()
    sums = pairs[:, 0] + pairs[:, 1]
    multiples = candidates[np.searchsorted(borders, pairs[:, 0] / np.maximum(sums, np.float32(1e-30)))]
    units = _half(sums / (multiples[:, 0] + multiples[:, 1]))
    return multiples, units, multiples * units.astype(np.float32)[:, None]


def q4_k(codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray, rounding: Rounding) -> np.ndarray:
    """Packs Q4_K blocks from groups of 128, so the eight scales of a block have only two distinct values."""
    count = codes.shape[1] // 128
    scales, zeros = _for_each(scales, count).reshape(-1, 2), _for_each(zeros, count).reshape(-1, 2)
    if (negative := scales < 0).any():  # Q4_K has no sign for a group, so its codes are mirrored.
        codes = np.where(np.repeat(negative.reshape(len(codes), -1), 128, axis=1), 15 - codes, codes)
        scales, zeros = abs(scales), np.where(negative, 15 - zeros, zeros)
    step_multiples, step_units, steps = _as_multiples(scales)
    depth_multiples, depth_units, depths = _as_multiples(zeros * steps)
    rounding.add_grid(scales, zeros, steps, -depths)
    # The first four scales and offsets have six bits of a byte each; the rest fill in what is left.
    (step, later_step), (depth, later_depth) = step_multiples.T, depth_multiples.T
    packed = step | later_step >> 4 << 6, depth | later_depth >> 4 << 6, later_step & 15 | later_depth << 4
    fields = step_units, depth_units, *(byte * np.uint32(0x01010101) for byte in packed), _paired(codes, 64)
    return _blocks(len(codes), len(scales), *fields)


def q8_0(codes: np.ndarray, scales: np.ndarray, rounding: Rounding) -> np.ndarray:
    """`codes` are int8."""
    steps = _half(scales)
    rounding.add(scales, steps.astype(np.float32))
    return _blocks(len(codes), codes.size // 32, _for_each(steps, codes.shape[1] // 32), codes)


def rounded_to_q8_0(values: np.ndarray, largest: np.ndarray, rounding: Rounding) -> np.ndarray:
    """`largest` is the greatest magnitude in each block of 32."""
    rounding.keeps_codes = False
    blocks, steps = values.reshape(-1, 32), _half(largest.reshape(-1, 1) / 127)
    divisors = np.maximum(steps.astype(np.float32), np.float32(1e-30))
    with np.errstate(invalid="ignore"):  # `Rounding` reports invalid values.
        codes = np.rint(blocks / divisors).clip(-127, 127)
        rounding.add(blocks, codes * divisors)
        return _blocks(len(values), len(blocks), steps, codes.astype(np.int8))
