"""The collectives of a world of several ranks."""

import torch

from .kernel import launch
from .mpi import Communicator


@launch("allreduce")
def _allreduce(input, residual, norm_weight, scale, bias, workspace, group, strategy, op, *_, **__):
    if op != 0:
        raise NotImplementedError("the rig has no fused all-reduce")
    return [torch.stack(Communicator(group).allgather(input.clone())).sum(0)]


@launch("allgather")
def _allgather(input, sizes, group):
    return torch.cat(Communicator(group).allgather(input.clone()))


def install():
    from tensorrt_llm._torch.distributed.ops import MNNVLAllReduce

    MNNVLAllReduce.is_mnnvl = staticmethod(lambda mapping, dtype: False)  # it would ask the driver
    torch.ops.trtllm.allreduce, torch.ops.trtllm.allgather = _allreduce, _allgather
