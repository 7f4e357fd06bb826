"""CUDA graphs. A capture notes each operator and kernel with its tensors; a replay repeats only those.

As on a GPU, a replay runs none of the model's Python, and sees new values only in the captured tensors.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from . import formats


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _as_they_are(tree):
    """The same memory, with shapes that a later `resize_` or `squeeze_` leaves alone."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tree)


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


class Graph:
    def __init__(self):
        self.calls = []

    def pool(self):
        return None

    def reset(self):
        self.calls = []

    @torch.inference_mode()
    def replay(self):
        for function, args, kwargs, outputs in self.calls:
            results = _tensors(function(*args, **kwargs))
            for index, output in outputs.items():
                formats.copy(output, results[index])


class _Capture(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self.graph = graph

    def note_kernel(self, function, args, kwargs, result):
        given = {_address(tensor) for tensor in _tensors((args, kwargs))}
        fresh = {i: tensor for i, tensor in enumerate(_tensors(result)) if _address(tensor) not in given}
        self.graph.calls.append((function, *_as_they_are((args, kwargs, fresh))))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        results = _tensors(result)
        is_view = func.is_view and all(_address(tensor) == _address(args[0]) for tensor in results)
        if not is_view and torch.Tag.inplace_view not in func.tags:
            self.note_kernel(func, args, kwargs, result)
        return result


@contextlib.contextmanager
def _capture(graph, pool=None, stream=None):
    with _Capture(graph):
        yield


def install():
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, _capture
