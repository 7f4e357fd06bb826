"""The shapes, types and sizes of the linear-attention layers' state, for one sequence on one rank."""

import math
from dataclasses import dataclass

from ..checkpoint.config import LINEAR_ATTENTION, TextConfig
from ..hosts.options.values import DTYPE_BYTES


@dataclass(frozen=True)
class StateSpec:
    layers: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    """How many earlier tokens the convolution keeps."""
    conv_dtype: str
    dtype: str

    @classmethod
    def of(cls, config: TextConfig, ranks: int, conv_dtype: str, dtype: str) -> "StateSpec":
        heads = -(-config.linear_num_key_heads // ranks), -(-config.linear_num_value_heads // ranks)
        dims = config.linear_key_head_dim, config.linear_value_head_dim
        layers, conv_width = config.layer_types.count(LINEAR_ATTENTION), config.linear_conv_kernel_dim - 1
        return cls(layers, *heads, *dims, conv_width, conv_dtype, dtype)

    @property
    def conv_shape(self) -> tuple[int, int]:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim, self.conv_width

    @property
    def recurrent_shape(self) -> tuple[int, int, int]:
        return self.value_heads, self.key_dim, self.value_dim

    @property
    def conv_bytes(self) -> int:
        return self.layers * math.prod(self.conv_shape) * DTYPE_BYTES[self.conv_dtype]

    @property
    def nbytes(self) -> int:
        """The size of the whole state. A native host also has state types of one byte per value."""
        values = self.layers * math.prod(self.recurrent_shape)
        return self.conv_bytes + values * DTYPE_BYTES.get(self.dtype, 1)

    @property
    def update_bytes(self) -> int:
        """The size of what one token writes to the state: its keys, its values, and `g` and `beta`."""
        values = self.key_heads * self.key_dim + self.value_heads * self.value_dim
        gate_bytes = 2 * self.value_heads * DTYPE_BYTES["float32"]
        return self.layers * (values * DTYPE_BYTES[self.conv_dtype] + gate_bytes)
