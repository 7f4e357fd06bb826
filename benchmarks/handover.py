"""Hand every weight of a checkpoint to the host, against reading the same tensors with safetensors.

    python benchmarks/handover.py FOLDER

Ours is the PyTorch backend's own loader, from the headers on. The host's modules are replaced by one that
copies whatever it is given through a small buffer, as on the way to a GPU. So do the peer's tensors.
"""

import argparse
import importlib
import sys
import types
from pathlib import Path
from unittest import mock

import torch
from safetensors import safe_open
from timing import PeakMemory, interleaved, print_machine, print_ratio, print_times

import trtllm_qwen35.engines
from trtllm_qwen35 import open_checkpoint
from trtllm_qwen35.engines.selection import make_plan
from trtllm_qwen35.formats import TensorInfo
from trtllm_qwen35.hosts.gpus import Gpu
from trtllm_qwen35.hosts.options.values import Backend, Options
from trtllm_qwen35.planning.target import Target

TARGET = Target(Backend.PYTORCH, Gpu("RTX 5090", 120, 32 << 30), Options())


def import_loader() -> types.ModuleType:
    """Without the host: the package around the loader would import it, for classes that are not used here."""
    name = "trtllm_qwen35.engines.classic.runtime"
    package = types.ModuleType(name)
    package.__path__ = [str(Path(trtllm_qwen35.engines.__file__).with_name("pytorch"))]
    sys.modules[name] = package
    sys.modules[f"{name}.quantization"] = mock.Mock(scales_at_run_time=lambda module: False)
    return importlib.import_module(f"{name}.loading")


class Sink:
    """Stands in for the model, each of its modules and each of their parameters."""

    model_config = types.SimpleNamespace(mapping=types.SimpleNamespace(tp_rank=0))

    def __init__(self) -> None:
        self.buffer, self.seen = torch.zeros(64 << 20, dtype=torch.uint8), []

    def copy_(self, tensor: torch.Tensor) -> None:
        self.seen.append((tensor.data_ptr(), tensor.nbytes))
        for piece in tensor.reshape(-1).view(torch.uint8).split(len(self.buffer)):
            self.buffer[: len(piece)].copy_(piece)

    def load_weights(self, parts: list[dict[str, torch.Tensor]]) -> None:
        for part in parts:
            for tensor in part.values():
                self.copy_(tensor)

    def get_submodule(self, _name: str) -> "Sink":
        return self

    A_log = dt_bias = output_factors = property(lambda self: self)


def ours(loading: types.ModuleType, folder: str, sink: Sink) -> object:
    plan = make_plan(open_checkpoint(folder), TARGET)
    loader = loading._Loader(sink, plan)
    for name, stored in plan.checkpoint.tensors.plain.items():
        loader.load_plain(name, stored)
    for module in plan.modules:
        loader.load_module(module)
    return loader


def peer(names: dict[Path, set[str]], sink: Sink) -> None:
    for file, wanted in names.items():
        with safe_open(file, "pt") as shard:
            for name in filter(wanted.__contains__, shard.offset_keys()):
                sink.copy_(shard.get_tensor(name))


def is_mapped(address: int, spans: list[range]) -> bool:
    return any(address in span for span in spans)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    checkpoint, loading, sink = open_checkpoint(args.folder), import_loader(), Sink()
    names: dict[Path, set[str]] = {}  # the text model's: the peer too leaves out vision and MTP
    fields = (field for linear in checkpoint.all_linears() for field in linear)
    for stored in (*checkpoint.tensors.plain.values(), *fields):
        if isinstance(stored, TensorInfo):
            names.setdefault(stored.file, set()).add(stored.name)

    with PeakMemory(0.001) as memory:  # this run also warms the page cache
        loader = ours(loading, args.folder, sink)
    maps = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
    files = {str(file.resolve()) for file in names}
    spans = [
        range(*(int(end, 16) for end in line[0].split("-"))) for line in maps if " ".join(line[5:]) in files
    ]
    total = sum(size for _, size in sink.seen)
    copied = sum(size for address, size in sink.seen if not is_mapped(address, spans))
    del loader
    print(f"{total / 2**30:.2f} GiB handed over, of which {copied / 2**30:.2f} GiB are copies")
    print(
        f"at most {(memory.peak - memory.before) / 2**30:.2f} GiB of extra anonymous memory; target under 1"
    )

    print_machine(args.threads)
    cases = {
        "ours": lambda: ours(loading, args.folder, sink) and None,
        "safetensors": lambda: peer(names, sink),
    }
    results = interleaved(cases, args.repeats)
    print_times(results)
    print_ratio(results, "ours", "safetensors", "at most 1.2")


if __name__ == "__main__":
    main()
