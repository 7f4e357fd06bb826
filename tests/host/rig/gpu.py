"""The rig on this machine's GPU, for the PyTorch backend on one rank."""

import torch

from . import formats, stubs
from .config import settings


def install():
    major, minor = torch.cuda.get_device_capability()
    settings.sm, settings.capturable = 10 * major + minor, True
    stubs.use_the_real("cuda")
    formats.E2M1 = formats.E2M1.cuda()
