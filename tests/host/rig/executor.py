"""Start the host's worker in the process of its `LLM`, where the host would spawn one through MPI."""

import atexit
import pickle

import numpy
import torch

from . import hooks, mpi, stubs


def as_sent(args):
    """The `LLM`'s arguments, as they reach a worker process."""
    ranks = args.world_size if args.backend == "_autodeploy" else args.parallel_config.world_size
    if max(ranks, 1) != mpi.WORLD_SIZE:
        raise NotImplementedError("the rig needs a process for each rank: see HostGroup")
    return pickle.loads(pickle.dumps(args))


def _create(engine, *, llm_args, **options):
    from tensorrt_llm.executor.worker import GenerationExecutorWorker

    for_proxies = ("model_world_size", "mpi_session", "reuse_mpi_comm", "return_logits", "tp_size")
    options = {name: value for name, value in options.items() if name not in for_proxies}
    worker = GenerationExecutorWorker(engine, llm_args=as_sent(llm_args), **options)
    atexit.unregister(worker.shutdown)  # it would keep every model of a test session alive
    return worker


def _substitute(module):
    module.GenerationExecutor.create = staticmethod(_create)


class NoLoop:
    """An `executor_cls` for an `LLM` whose engine a test drives, a step at a time."""

    def __init__(self, make_engine):
        self._make_engine = make_engine

    def create(self, engine, *, llm_args, hf_model_dir, **_):
        self.engine = self._make_engine(as_sent(llm_args), hf_model_dir)
        return self

    def is_shutdown(self):
        return False

    def shutdown(self):
        pass

    def generate_async(self, *args, **kwargs):
        raise NotImplementedError("this LLM has no serving loop: make one without `Engine.load`")


def _leave_cpu_affinity(module):
    """The worker asks the driver which cores are near its GPU."""
    module.BaseWorker._configure_affinity = lambda worker, device_id: None


def _spoil_new_states(module):
    """The host leaves them unwritten. NaN makes a read of one plain to see."""
    manager = module.MambaCacheManager
    construct = manager.__init__

    def construct_spoiled(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        for layer in self.mamba_layer_offsets:
            self.get_conv_states(layer).fill_(torch.nan)
            self.get_ssm_states(layer).fill_(torch.nan)

    manager.__init__ = construct_spoiled


def _to_tensor(image):
    """torchvision's `ToTensor()`, through which the server passes each image that it loads."""
    return torch.tensor(numpy.asarray(image)).permute(2, 0, 1) / 255


def _time_no_tactic(module):
    """Every tactic is the same stand-in here."""
    module.AutoTuner._profile_single_kernel = lambda *args, **kwargs: 1.0


def install():
    stubs.provide("torchvision.transforms.ToTensor", lambda: _to_tensor)
    hooks.after_import("tensorrt_llm.executor.executor", _substitute)
    hooks.after_import("tensorrt_llm._torch.autotuner", _time_no_tactic)
    hooks.after_import("tensorrt_llm.executor.base_worker", _leave_cpu_affinity)
    hooks.after_import("tensorrt_llm._torch.pyexecutor.mamba_cache_manager", _spoil_new_states)
