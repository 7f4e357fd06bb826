import torch

from tests.fixtures import NAMES, made
from tests.formats.checkpoints import OTHERS, other
from trtllm_qwen35 import open_checkpoint
from trtllm_qwen35.engines.embedded.runtime.model import load_on
from trtllm_qwen35.engines.embedded.runtime.placement import Devices
from trtllm_qwen35.engines.selection import make_plan
from trtllm_qwen35.hosts.gpus import Gpu
from trtllm_qwen35.hosts.options.values import Backend, Options
from trtllm_qwen35.planning.target import Target

CPU = torch.device("cpu")
# Smoothed or reordered weights, which no packed kernel takes.
_NEVER_PACKED = ("dense-text-nvfp4-awq", "dense-text-int4-awq", "dense-text-gptq_act_order")
PACKED = [name for name in (*NAMES, *OTHERS) if not name.endswith("bf16") and name not in _NEVER_PACKED]


def folder_of(name):
    return other(name) if name in OTHERS else made(name)


def plan_of(name, sm=86, memory=32 << 30, backend=Backend.PYTORCH, **options):
    target = Target(backend, Gpu(f"SM{sm}", sm, memory), Options(**{"dtype": "float32", **options}))
    return make_plan(open_checkpoint(folder_of(name)), target)


def embedded_model(name, dtype, sm=86, memory=32 << 30):
    """Planned for a GPU, with its tensors on the CPU."""
    return load_on(folder_of(name), dtype, Devices((CPU,), gpu=Gpu(f"SM{sm}", sm, memory)))
