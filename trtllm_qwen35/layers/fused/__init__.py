"""Triton kernels for the work between a decode step's GEMMs.

Each function is one launch. Its `plain_` twin states the same arithmetic in torch, and tests compare the two.
"""

MOST_REGISTERS = 255
"""Without a stated limit, the assembler sometimes spills a few registers to fit more blocks on an SM."""
