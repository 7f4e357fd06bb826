"""Tensor work: reading, decoding and re-packing. Only `dequantize_nvfp4` is public."""

from .codecs.nvfp4 import dequantize_nvfp4

__all__ = ["dequantize_nvfp4"]
