"""A linear's rows as the bytes of a GGUF type, a few at a time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....checkpoint.arrays import Arrays
from ....formats import INT8, PLAIN, Linear, integers
from ..kernels import GgufType
from . import blocks
from .blocks import Rounding
from .int4 import int4_codes, int4_grid

_INT4_PACKERS = {GgufType.Q4_0: blocks.q4_0, GgufType.Q4_1: blocks.q4_1, GgufType.Q4_K: blocks.q4_k}
_RUN_VALUES = 1 << 21  # temporaries of this size stay in the processor's cache
_COPY_VALUES = 1 << 22


class Rows(NamedTuple):
    linear: Linear
    kind: GgufType
    arrays: Arrays
    column_order: np.ndarray | None
    """Each row is cut into as many runs as this has entries, and those are written in this order."""
    rounding: Rounding

    def _runs(self, values: int = _RUN_VALUES) -> Iterator[slice]:
        step = 128 * max(values // self.linear.columns // 128, 1)
        return (slice(row, min(row + step, self.linear.rows)) for row in range(0, self.linear.rows, step))

    def _reordered(self, values: np.ndarray) -> np.ndarray:
        order = self.column_order
        if order is None:
            return values
        if values.shape[1] % len(order):  # One scale spans several runs.
            values = np.repeat(values, len(order), axis=1)
        return values.reshape(len(values), len(order), -1).take(order, axis=1).reshape(len(values), -1)

    def _nvfp4(self) -> Iterator[np.ndarray]:
        """Yields the NVFP4 blocks, which do not include the scale of the whole tensor."""
        assert self.linear.weight_scale is not None
        pairs, scales = self.arrays.raw(self.linear.weight), self.arrays.raw(self.linear.weight_scale)
        for run in self._runs():
            codes = blocks.one_code_a_byte(self._reordered(pairs[run]))
            yield blocks.nvfp4(codes, self._reordered(scales[run]))

    def _int4(self) -> Iterator[np.ndarray]:
        weight, (scales, zeros) = self.arrays.raw(self.linear.weight), int4_grid(self.linear, self.arrays)
        for run in self._runs():
            parts = int4_codes(self.linear, weight, run), scales[run], zeros[run]
            codes, run_scales, run_zeros = map(self._reordered, parts)
            yield _INT4_PACKERS[self.kind](codes, run_scales, run_zeros, self.rounding)

    def _int8(self) -> Iterator[np.ndarray]:
        from ....weights.codecs import encoded
        from ....weights.codecs.int8 import Int8Codec
        from ....weights.reader import Reader

        tensors = encoded(self.linear, Reader())
        for run in self._runs():
            codes, scales = Int8Codec().values(self.linear, tensors["weight"], run), tensors["scale"][run]
            yield blocks.q8_0(self._reordered(codes.numpy()), self._reordered(scales.numpy()), self.rounding)

    def _keeps_int8_codes(self) -> bool:
        linear, runs = self.linear, 1 if self.column_order is None else len(self.column_order)
        if linear.format is not INT8 or self.kind is not GgufType.Q8_0 or linear.pre_quant_scale:
            return False
        whole_blocks = math.gcd(linear.group_size, linear.columns // runs) % self.kind.block == 0
        return whole_blocks and integers.is_symmetric(linear) and not integers.is_reordered(linear)

    def _decoded(self) -> Iterator[np.ndarray]:
        import torch

        from ....weights.codecs import decode, encoded
        from ....weights.reader import Reader

        tensors = encoded(self.linear, Reader())
        for run in self._runs(_RUN_VALUES // 4):
            values = self._reordered(decode(self.linear, tensors, torch.float32, run).contiguous().numpy())
            if self.kind is GgufType.F32:
                yield values
            else:
                largest = torch.from_numpy(values).view(-1, self.kind.block).abs().amax(1).numpy()
                yield blocks.rounded_to_q8_0(values, largest, self.rounding)

    def packed(self) -> Iterator[np.ndarray]:
        linear = self.linear
        if self.kind is GgufType.NVFP4:
            return self._nvfp4()
        if self.kind in _INT4_PACKERS:
            return self._int4()
        if self._keeps_int8_codes():
            return self._int8()
        if linear.format is not PLAIN or linear.pre_quant_scale:
            return self._decoded()
        read = self.arrays.raw if self.kind.name == linear.weight.dtype else self.arrays.floats
        runs = (linear.weight.rows(run.start, run.stop - run.start) for run in self._runs(_COPY_VALUES))
        return (self._reordered(read(run)) for run in runs)
