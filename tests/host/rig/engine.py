"""The host's real model engine and caches, driven a step at a time in place of its scheduler."""

import dataclasses
import inspect
import types
from unittest import mock

import torch

from . import mpi
from .executor import NoLoop
from .scheduler import Scheduler


@dataclasses.dataclass(frozen=True)
class Inputs:
    keywords: dict  # for the model's forward
    lengths: dict  # request id -> its number of tokens, in the batch's order
    scheduled: object


def _if_taken_by(function, **keywords):
    """Those of the keywords that this host's function has."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in keywords.items() if name in parameters}


def _start_worker(args, checkpoint_dir):
    """Run the worker's own set-up, but for the sampler, the scheduler and the run that sizes caches."""
    from tensorrt_llm._torch.pyexecutor import py_executor_creator as creator

    def no_executor(start_worker, **parts):
        return types.SimpleNamespace(**parts, start_worker=lambda: None)

    more = _if_taken_by(creator.create_py_executor, lora_config=args.lora_config)
    with (
        mock.patch.object(creator, "create_py_executor_instance", no_executor),
        mock.patch.object(creator, "instantiate_sampler", lambda *args, **kwargs: None),
        mock.patch.object(creator, "_adjust_torch_mem_fraction", lambda *args: None),
        mock.patch.object(creator.KvCacheCreator, "try_prepare_estimation", lambda self: False),
    ):
        return creator.create_py_executor(args, checkpoint_dir, args.tokenizer, **more)


class Engine:
    """`model`, `cache` and `model_engine` are the host's objects; `args` is the worker's copy."""

    def __init__(self, args, worker):
        from tensorrt_llm._torch.pyexecutor.resource_manager import ResourceManager, ResourceManagerType

        self.args = args
        self.llm = None
        self.model_engine = worker.model_engine
        self.model = worker.model_engine.model
        self.cache = worker.resources[worker.model_engine.kv_cache_manager_key]
        self.max_seq_len = worker.max_seq_len
        self.drafter = worker.drafter
        self._resources = ResourceManager(worker.resources)
        self._speculation = worker.resources.get(ResourceManagerType.SPEC_RESOURCE_MANAGER)
        # The host's scheduler admits a batch for each pipeline stage.
        capacity = self.model_engine.batch_size * self.model_engine.mapping.pp_size
        self._scheduler = Scheduler(self.cache, capacity)

    @classmethod
    def from_llm_args(cls, args, checkpoint_dir):
        return cls(args, _start_worker(args, checkpoint_dir))

    @classmethod
    def load(cls, checkpoint_dir, **llm_kwargs):
        from tensorrt_llm import LLM

        llm_kwargs = {"attn_backend": "VANILLA", **llm_kwargs}
        llm = LLM(model=str(checkpoint_dir), executor_cls=NoLoop(cls.from_llm_args), **llm_kwargs)
        engine = llm._executor.engine
        engine.llm = llm
        return engine

    def attach(self, request_id, multimodal_data):
        """Admit a request with what the input processor made for it. Call before its first step."""
        self._scheduler.admit(request_id).py_multimodal_data = multimodal_data

    def step(self, batch, as_context=()):
        """One forward pass: {request id: new tokens} to {request id: logits [tokens, vocabulary]}."""
        return self.forward(self.prepare(batch, as_context))

    @torch.inference_mode()
    def prepare(self, batch, as_context=()):
        """Schedule the batch. One token for a known request is generation, unless it is in `as_context`."""
        from tensorrt_llm._torch.utils import model_extra_attrs

        scheduled = self._scheduler.schedule(batch, as_context)
        speculation = None
        if self._speculation is not None:
            self._speculation.prepare_resources(scheduled)
            speculation = self.model_engine._set_up_spec_metadata(self._speculation)
        with model_extra_attrs(self.model.extra_attrs):
            metadata = self.model_engine._set_up_attn_metadata(self.cache)
            prepare = self.model_engine._prepare_inputs
            more = _if_taken_by(prepare, resource_manager=self._resources)
            keywords, _ = prepare(scheduled, self.cache, metadata, speculation, **more)
        lengths = {r.py_request_id: r.context_chunk_size for r in scheduled.all_requests()}
        return Inputs(keywords, lengths, scheduled)

    @torch.inference_mode()
    def forward(self, inputs):
        from tensorrt_llm._torch.utils import model_extra_attrs

        with model_extra_attrs(self.model.extra_attrs):
            outputs = self.model_engine._forward_step(inputs.keywords, None, gather_context_logits=True)
        logits, lengths = outputs["logits"].float(), list(inputs.lengths.values())
        if self.drafter is not None:  # the host then keeps only each request's last logits
            self.drafter.run_drafter_post(inputs.scheduled)
            lengths = [1] * len(lengths)
        if self.model_engine.mapping.has_pp():  # as the last stage sends its tokens to the others
            stages = mpi.Communicator(self.model_engine.mapping.pp_group)
            logits = stages.bcast(logits, root=stages.Get_size() - 1)
        logits = logits.split(lengths)
        return dict(zip(inputs.lengths, logits, strict=True))

    @torch.inference_mode()
    def free(self, request_id):
        if request_id in getattr(self.cache, "mamba_cache_index", ()):
            self._spoil_states(self.cache.mamba_cache_index[request_id])
        request = self._scheduler.free(request_id)
        if self._speculation is not None:
            self._speculation.free_resources(request)

    def states(self):
        """Each linear-attention layer's convolution and recurrent state, with a row for each slot."""
        for layer in getattr(self.cache, "mamba_layer_offsets", ()):
            yield self.cache.get_conv_states(layer)
            yield self.cache.get_ssm_states(layer)

    def _spoil_states(self, slots):
        """NaN makes a read of another request's state plain to see."""
        for states in self.states():
            states[slots] = torch.nan
