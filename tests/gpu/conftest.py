"""`make test-gpu`. Where it can, a test also runs on the CPU's stand-ins, which keeps it in working order."""

import pytest
import torch

from trtllm_qwen35.engines.embedded.runtime.placement import Devices, find_devices
from trtllm_qwen35.hosts.gpus import Gpu

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")]


@pytest.fixture(params=[pytest.param("gpu", marks=ON_GPU), "stand-in"])
def devices(request):
    if request.param == "gpu":
        return find_devices("cuda:0")
    request.getfixturevalue("stand_in")(86)
    return Devices((torch.device("cpu"),), gpu=Gpu("SM86", 86, 32 << 30))
