"""MPI and NCCL between real processes, over gloo. `process.HostGroup` starts a world of several."""

import datetime
import functools
import os
import pickle

import torch
import torch.distributed as dist

from . import hooks, stubs
from .kernel import launch

RANK = int(os.environ.get("HOST_RIG_RANK", 0))
WORLD_SIZE = int(os.environ.get("HOST_RIG_WORLD_SIZE", 1))


@functools.cache
def _gloo():
    """Not torch's default group, which would tell libraries that they run distributed."""
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = datetime.timedelta(seconds=300)
    store = dist.FileStore(os.environ["HOST_RIG_STORE"], WORLD_SIZE)
    return dist.ProcessGroupGloo(store, RANK, WORLD_SIZE, options)


class _Sending:
    def __init__(self, value, rank, channel):
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        self._messages = (torch.tensor([len(data)]), data)
        self._sends = [_gloo().send([message], rank, channel) for message in self._messages]

    def wait(self):
        while self._sends:
            self._sends.pop(0).wait()


def _send(value, rank, channel=0):
    _Sending(value, rank, channel).wait()


def _receive(rank, channel=0):
    length = torch.zeros(1, dtype=torch.long)
    _gloo().recv([length], rank, channel).wait()
    data = torch.empty(int(length), dtype=torch.uint8)
    _gloo().recv([data], rank, channel).wait()
    return pickle.loads(data.numpy().tobytes())


class Communicator:
    def __init__(self, ranks=range(WORLD_SIZE)):
        self.ranks = list(ranks)

    def Get_rank(self):
        return self.ranks.index(RANK)

    def Get_size(self):
        return len(self.ranks)

    def Split_type(self, *args, **kwargs):
        return self

    group = property(Split_type)

    def Incl(self, ranks):
        return Communicator(ranks)

    def Create_group(self, group):
        return group

    def Barrier(self):
        self.allgather(None)

    # Channel 0 is the collectives'.
    def isend(self, value, dest, tag=0):
        return _Sending(value, self.ranks[dest], 1 + tag)

    def send(self, value, dest, tag=0):
        self.isend(value, dest, tag).wait()

    def recv(self, source, tag=0):
        return _receive(self.ranks[source], 1 + tag)

    def bcast(self, value, root=0):
        if self.Get_rank() != root:
            return _receive(self.ranks[root])
        for rank in self.ranks:
            if rank != RANK:
                _send(value, rank)
        return value

    def Bcast(self, message, root=0):
        view = memoryview(message[0]).cast("B")
        data = self.bcast(bytes(view), root)
        if self.Get_rank() != root:
            view[:] = data

    def allgather(self, value):
        return [self.bcast(value, root) for root in range(len(self.ranks))]

    def allreduce(self, value, op=sum):
        return op(self.allgather(value))


class _Pipeline:
    """`torch.classes.trtllm.NcclCommunicatorOp`, which carries activations between stages."""

    def __init__(self, world_size, rank):
        assert (world_size, rank) == (WORLD_SIZE, RANK), "NCCL would wait for other ranks"

    @launch("nccl_send")
    def send(self, tensor, rank):
        _send(tensor.clone(), rank)

    @launch("nccl_recv")
    def recv(self, tensor, rank):
        sent = _receive(rank)
        assert (sent.shape, sent.dtype) == (tensor.shape, tensor.dtype), "NCCL would misread this"
        tensor.copy_(sent)


def _spawn_no_workers(llm):
    """Each rank makes its own `LLM`, and is its own worker."""
    llm.get_device_count = lambda: WORLD_SIZE
    llm.MpiPoolSession = lambda n_workers: None


def install():
    stubs.provide("mpi4py.MPI.COMM_WORLD", Communicator())
    stubs.provide("mpi4py.MPI.MIN", min)
    stubs.provide("mpi4py.util.pkl5.Intracomm", lambda communicator: communicator)
    stubs.provide("tensorrt_llm.bindings.BuildInfo.ENABLE_MULTI_DEVICE", True)
    torch.classes.trtllm.NcclCommunicatorOp = _Pipeline
    if WORLD_SIZE > 1:
        from . import nccl

        hooks.after_import("tensorrt_llm.llmapi.llm", _spawn_no_workers)
        hooks.after_import("tensorrt_llm", lambda _: nccl.install())
