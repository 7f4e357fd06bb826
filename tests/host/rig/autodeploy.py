"""What AutoDeploy's worker needs on a CPU, and its engine driven a step at a time."""

import contextlib
import functools
import inspect
import os
import types
from unittest import mock

import torch

from . import hooks, mpi
from .executor import NoLoop
from .paged_cache import PagedPool
from .scheduler import Scheduler

# What the cache sizing sees as free. It really allocates its share, and may count recurrent state in it.
_FREE_BYTES = 256 << 20


def worker_arguments(args):
    """What the worker makes of the `LLM`'s arguments."""
    if hasattr(args, "get_pytorch_backend_config"):
        return args.get_pytorch_backend_config()
    return args


@contextlib.contextmanager
def _without_process_groups():
    from tensorrt_llm._torch.auto_deploy.shim import ad_executor
    from tensorrt_llm._torch.auto_deploy.transform.library import kvcache

    if hasattr(kvcache, "all_gather_object"):  # its cache sizing takes a group for granted
        with (
            mock.patch.object(ad_executor.dist, "initialize_or_skip"),
            mock.patch.object(kvcache, "get_world_size", lambda: 1),
            mock.patch.object(kvcache, "all_gather_object", lambda every, own: every.__setitem__(0, own)),
        ):
            yield
    else:
        with mock.patch.object(ad_executor, "initialize_or_skip"):
            yield


def _compiling():
    """Compiling takes minutes on a CPU, so it is done only on request."""
    return torch.compiler.set_stance("default" if os.environ.get("HOST_RIG_COMPILE") else "force_eager")


def _run_on_the_cpu(ad_executor):
    create, compute_logits = ad_executor.create_autodeploy_executor, ad_executor.ADEngine._compute_logits

    @functools.wraps(create)
    def create_on_the_cpu(ad_config, **options):
        from tensorrt_llm._torch.pyexecutor import resource_manager

        if mpi.WORLD_SIZE > 1:
            raise NotImplementedError("the rig runs AutoDeploy on one rank")
        with (
            _compiling(),
            _without_process_groups(),
            mock.patch.object(resource_manager, "KVCacheManagerCpp", PagedPool),
            mock.patch.object(torch.cuda, "mem_get_info", lambda: (_FREE_BYTES, _FREE_BYTES)),
        ):
            executor = create(ad_config.model_copy(update={"device": "cpu"}), **options)
        with torch.inference_mode():
            for cache in executor.model_engine.cache_seq_interface._caches.values():
                if cache.is_floating_point():
                    cache.fill_(100)  # so that a read of what was never written is plain to see
        return executor

    def compute_logits_as_compiled(engine):
        with _compiling():
            return compute_logits(engine)

    ad_executor.create_autodeploy_executor = create_on_the_cpu
    ad_executor.ADEngine._compute_logits = compute_logits_as_compiled


def _start_worker(args):
    """Run the worker's own set-up, but start no loop."""
    from tensorrt_llm._torch.auto_deploy.shim import ad_executor

    def no_executor(resources, scheduler, *, model_engine, **_):
        return types.SimpleNamespace(model_engine=model_engine, resources=resources)

    with mock.patch.object(ad_executor, "PyExecutor", no_executor):
        worker = ad_executor.create_autodeploy_executor(worker_arguments(args))
    return worker.model_engine, worker.resources


class AutoDeployEngine:
    """Has `step` and `free` as `Engine` has. `model` is the final graph, and `caches` its caches by name."""

    def __init__(self, args):
        from tensorrt_llm._torch.pyexecutor.resource_manager import ResourceManagerType

        self.args, self.llm, self.max_seq_len = args, None, args.max_seq_len
        self.host, self._resources = _start_worker(args)
        self.model, self.sequences = self.host.model, self.host.cache_seq_interface.info
        self.caches = self.host.cache_seq_interface._caches
        manager = self._resources.get_resource_manager(ResourceManagerType.KV_CACHE_MANAGER)
        self._scheduler = Scheduler(manager, self.sequences.max_batch_size)

    @classmethod
    def load(cls, checkpoint_dir, **llm_kwargs):
        from tensorrt_llm._torch.auto_deploy import LLM

        llm = LLM(model=str(checkpoint_dir), executor_cls=NoLoop(lambda args, _: cls(args)), **llm_kwargs)
        engine = llm._executor.engine
        engine.llm = llm
        return engine

    def step(self, batch, as_context=()):
        """One forward pass: {request id: new tokens} to {request id: logits [tokens, vocabulary]}."""
        return self.forward(self.prepare(batch, as_context))

    @torch.inference_mode()
    def prepare(self, batch, as_context=()):
        """Returns each request's number of tokens, in the batch's order."""
        scheduled = self._scheduler.schedule(batch, as_context)
        if "gather_context_logits" in inspect.signature(self.host._prepare_inputs).parameters:
            self.host._prepare_inputs(scheduled, self._resources, gather_context_logits=True)
        else:
            self.host._prepare_inputs(scheduled, self._resources)
        return {request.py_request_id: request.context_chunk_size for request in scheduled.all_requests()}

    @torch.inference_mode()
    def forward(self, lengths):
        logits = self.host._compute_logits()
        if isinstance(logits, torch.Tensor):  # some hosts split it by request themselves
            logits = logits.split(list(lengths.values()))
        return dict(zip(lengths, (x.float() for x in logits), strict=True))

    def free(self, request_id):
        """Its state stays in its slot, as on a GPU."""
        self._scheduler.free(request_id)


def install():
    hooks.after_import("tensorrt_llm._torch.auto_deploy.shim.ad_executor", _run_on_the_cpu)
