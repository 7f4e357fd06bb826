"""How a linear layer is stored, told from its tensors' names, dtypes and shapes alone. No torch."""

from . import fp8_block, fp8_channel, fp8_tensor, int4, int8, nvfp4, plain
from .linear import Format, Leaves, Linear, QuantizedEmbedding, Quantizer, UniformExperts, stored_bytes
from .registry import BY_LABEL, FORMATS, ROLES, absent_tensor, recognise, recognise_any_size, register
from .stored import FLOATS, ITEM_BYTES, TensorInfo

# Where two formats fit the same tensors, the first is taken.
PLAIN = register(plain.FORMAT)
FP8_BLOCK = register(fp8_block.FORMAT)
FP8_TENSOR = register(fp8_tensor.FORMAT)
FP8_CHANNEL = register(fp8_channel.FORMAT)
NVFP4 = register(nvfp4.FORMAT)
INT4 = register(int4.FORMAT)
INT8 = register(int8.FORMAT)
