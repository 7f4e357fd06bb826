"""What tests run inside a host process. The host is imported only there."""

import contextlib
import inspect
import os
import socket
import threading
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.fixtures import relative_error

SMALL = {"max_batch_size": 4, "max_seq_len": 256, "max_num_tokens": 256}
HUMMING = "packed for Humming"
"""Among a model's weight dtypes."""
NO_HUMMING = {"TRTLLM_QWEN35_HUMMING": "0"}


@contextlib.contextmanager
def loaded(folder, env=None, rig=None, **options):
    """An engine in float32, unless `dtype` says otherwise, with these switches and rig settings."""
    from tests.host.rig import configured
    from tests.host.rig.engine import Engine

    with mock.patch.dict(os.environ, env or {}), configured(**rig or {}):
        engine = Engine.load(folder, **{"dtype": "float32", **SMALL, **options})
        try:
            yield engine
        finally:
            engine.llm.shutdown()


@contextlib.contextmanager
def serving(folder, env=None, rig=None, **options):
    """As `loaded`, but an `LLM` with the host's own serving loop, after its warm-up."""
    import tensorrt_llm.serve.openai_server  # noqa: F401  as `trtllm-serve` has, when it makes its `LLM`
    from tensorrt_llm import LLM

    from tests.host.rig import configured

    with (
        mock.patch.dict(os.environ, env or {}),
        configured(**rig or {}),
        LLM(model=str(folder), **{"dtype": "float32", **SMALL, **options}) as llm,
    ):
        yield llm


def openai_server(llm, kind=None):
    from tensorrt_llm.serve.openai_server import OpenAIServer

    settings = {"server_role": None, "metadata_server_cfg": None}
    if "tool_parser" in inspect.signature(OpenAIServer).parameters:
        settings["tool_parser"] = None
    return (kind or OpenAIServer)(llm=llm, model="served", **settings)


@contextlib.contextmanager
def listening(llm):
    """The URL of the host's OpenAI server for `llm`, on a thread of this process."""
    import uvicorn

    with socket.create_server(("127.0.0.1", 0)) as listener:
        app = openai_server(llm).app
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def submits_requests(llm):
    """Only the first rank does. On the others, this serves until that one shuts down."""
    llm._executor.block_subordinates()
    return llm._executor.rank == 0


def start(folder, **options):
    with loaded(folder, **options):
        pass


def largest(errors):
    """NaN if any of them is. The built-in `max` drops a NaN unless it comes first."""
    return torch.tensor(list(errors), dtype=torch.float64).max().item()


def smallest(errors):
    """NaN if any of them is."""
    return torch.tensor(list(errors), dtype=torch.float64).min().item()


def batch_errors(engine, ids, logits):
    """The error against `logits` of each way in which a scheduler may cut 70 tokens."""
    ids, logits = ids.flatten().tolist(), logits[0]

    def joined(steps, request):
        return torch.cat([step[request] for step in steps if request in step])

    errors = {"prefill": relative_error(engine.step({0: ids})[0], logits)}
    engine.free(0)

    steps = [engine.step({1: ids[:66]})] + [engine.step({1: [token]}) for token in ids[66:]]
    errors["decode"] = relative_error(joined(steps[1:], 1), logits[66:])
    engine.free(1)

    cuts = [(0, 20), (20, 21), (21, 23), (23, 70)]
    steps = [engine.step({2: ids[begin:end]}, as_context={2}) for begin, end in cuts]
    errors["chunked"] = relative_error(joined(steps[1:], 2), logits[20:])

    # Request 2 stays, so that slots and batch rows differ. Then: a new prompt beside a later chunk
    # and a decode, a one-token prompt, and decodes in another order.
    steps = [
        engine.step({3: ids[:30], 4: ids[:9]}),
        engine.step({3: ids[30:31], 5: ids[:1], 4: ids[9:40]}),
        engine.step({5: ids[1:2], 4: ids[40:41], 3: ids[31:32]}),
    ]
    errors["mixed"] = largest(
        relative_error(joined(steps, request), logits[:length])
        for request, length in ((3, 32), (4, 41), (5, 2))
    )
    for request in (2, 3, 4, 5):
        engine.free(request)
    return errors


def errors_of(folder, ids, logits, **options):
    with loaded(folder, **options) as engine:
        return batch_errors(engine, ids, logits)


def within(errors, tolerance=1e-4):
    return all(error < tolerance for error in errors.values())  # which NaN is not


class Capturable(TorchDispatchMode):
    """Notes each operation that a CUDA graph can't hold, except inside the rig's stand-in kernels."""

    def __init__(self):
        super().__init__()
        self.count, self.forbidden = 0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        masks = func in (torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default) and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        dynamic = torch.Tag.dynamic_output_shape in func.tags and func is not torch.ops.aten.index.Tensor
        if (
            masks
            or dynamic
            or torch.Tag.data_dependent_output in func.tags
            or func is torch.ops.aten.item.default
        ):
            self.forbidden.append(str(func))
        return func(*args, **kwargs or {})


def weight_dtypes(engine):
    """Of each module with a weight matrix, by its name without the layer's number."""
    found = {}
    for name, parameter in engine.model.named_parameters():
        module, _, leaf = name.rpartition(".")
        module = module.removesuffix(".backend")  # some hosts wrap the experts
        module, packed, _ = module.partition(".humming.")
        if leaf in ("weight", "w2_weight") and parameter.dim() > 1:
            found.setdefault(module.split(".", 3)[-1], set()).add(HUMMING if packed else parameter.dtype)
    return {name: dtypes.pop() if len(dtypes) == 1 else dtypes for name, dtypes in found.items()}


def errors_and_dtypes(folder, ids, logits, **options):
    with loaded(folder, **options) as engine:
        return batch_errors(engine, ids, logits), weight_dtypes(engine)
