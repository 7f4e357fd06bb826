"""`python -m tests.humming.compile SM`: compile Humming's real kernels for the released models' GEMMs.

Nothing is launched. Humming remembers its device and compiler, so each GPU needs a process of its own.
"""

import sys
from unittest import mock

import torch

from trtllm_qwen35.formats import FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR, INT4, INT8, NVFP4
from trtllm_qwen35.layers.humming.gemm import Gemm
from trtllm_qwen35.planning.humming import GemmSpec

from . import device

# Format, rows, columns, group, zero points and experts: each format as a linear and as experts.
PRODUCTS = (
    GemmSpec(NVFP4, 34816, 5120, 16, False, 0),  # the 27B's gate and up
    GemmSpec(NVFP4, 248320, 5120, 16, False, 0),  # its lm_head
    GemmSpec(NVFP4, 96, 5120, 16, False, 0),  # its in_proj_ba
    GemmSpec(FP8_TENSOR, 16384, 5120, 0, False, 0),
    GemmSpec(FP8_CHANNEL, 5120, 6144, 0, False, 0),
    GemmSpec(FP8_BLOCK, 5120, 17408, 128, False, 0),
    GemmSpec(INT4, 5120, 17408, 128, False, 0),
    GemmSpec(INT4, 14336, 5120, 128, True, 0),
    GemmSpec(INT8, 5120, 6144, 128, True, 0),
    GemmSpec(INT8, 1024, 2048, 128, False, 256),
    GemmSpec(NVFP4, 1024, 2048, 16, False, 256),  # the 35B-A3B's experts
    GemmSpec(NVFP4, 2048, 256, 16, False, 256),  # their down, on one of two ranks
    GemmSpec(FP8_TENSOR, 1024, 2048, 0, False, 256),
    GemmSpec(FP8_CHANNEL, 2048, 512, 0, False, 256),
    GemmSpec(FP8_BLOCK, 2048, 64, 64, False, 256),  # a block that eight ranks cut
    GemmSpec(INT4, 1024, 2048, 128, False, 128),
    GemmSpec(INT4, 2048, 512, 32, True, 256),
)


def compile_products(sm):
    """The kernels for the fewest rows, which decoding uses, and for the most."""
    from humming.kernel.humming import HummingKernel

    device.describe(sm)
    torch.version.cuda = "13.0"  # as in requirements.txt: Humming takes the compiler that matches torch
    dtype = torch.bfloat16 if sm >= 80 else torch.float16
    with device.without_cuda(), mock.patch.object(HummingKernel, "register_kernel"):
        for gemm_spec in PRODUCTS:
            gemm = Gemm(gemm_spec, dtype, torch.device("cpu"))
            layer, compute, ranges = HummingKernel._resolve_configs(
                gemm.layer_config, gemm.compute_config, None, 0
            )
            for *_, tuning in (ranges[0], ranges[-1]):
                tuning = {key: value for key, value in tuning.items() if key != "num_sms"}
                yield HummingKernel(**layer, **compute, **tuning).kernel_filename


if __name__ == "__main__":
    print(*compile_products(int(sys.argv[1])), sep="\n")
