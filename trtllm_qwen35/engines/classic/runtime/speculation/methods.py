"""When each method commits: MTP and EAGLE3 inside the model's step, n-gram after the host's sampler."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensorrt_llm._torch.attention_backend import trtllm
from torch import Tensor

from .....hosts.patching import replacing, wrap_instance
from ....trtllm.drafting import MULTI_TOKEN_SMS
from ....trtllm.runtime.sampling.steps import InsideModel
from ..state import RecurrentState
from ..steps import Step, listen
from .metadata import WithDrafts, mark_drafts


def _show_drafts(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args, kwargs | {"attn_metadata": mark_drafts(kwargs["attn_metadata"])}


def _turn_on_drafts(metadata: Any, batch_size: int, drafts: int) -> None:
    """Sets attention up for draft tokens. Each release of the host takes only some of these arguments."""
    arguments = dict.fromkeys(("max_draft_tokens", "max_draft_len", "max_total_draft_tokens"), drafts)
    arguments |= {"batch_size": batch_size, "is_spec_decoding_enabled": True}
    arguments |= {"is_spec_dec_tree": False, "is_spec_dec_dynamic_tree": False}
    taken = inspect.signature(metadata.update_spec_dec_param).parameters
    metadata.update_spec_dec_param(**{name: value for name, value in arguments.items() if name in taken})


class Speculator:
    """A speculator is made before any tensor is real. `start` runs for each of the host's two caches."""

    state: RecurrentState
    sampler: InsideModel | None = None
    """Only a method that accepts tokens inside the model's step has one."""

    def __init__(self, model: Any) -> None:
        model.model.register_forward_pre_hook(_show_drafts, with_kwargs=True)
        listen(model, self.prepare)

    def start(self, state: RecurrentState) -> None:
        self.state = state

    def prepare(self, step: Step) -> None:
        raise NotImplementedError


class OneModelSpeculator(Speculator):
    """The host's worker accepts tokens, and drafts the next ones, in the model's forward pass."""

    sampler: InsideModel

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._model = model
        wrap_instance(model.spec_worker, "MTPWorker.forward", self._work)
        wrap_instance(model.spec_worker, "MTPWorker.sample_and_accept_draft_tokens", self._accept)

    def start(self, state: RecurrentState) -> None:
        super().start(state)
        replay = state.replay
        model, slots = self._model, replay.slots
        sampler = model.sampler_class(len(slots), model.config.vocab_size, slots.device)
        self.sampler = InsideModel(sampler, replay.tokens)

    def prepare(self, step: Step) -> None:
        self.sampler.before_step(step.prompts, step.decodes, step.attn_metadata.is_cuda_graph)
        # Host fault: with overlapped steps, its scheduler may count no drafts in a request's first decode.
        # A step that a prompt fills then has too many tokens, which ends the server.
        for request in step.prompts:
            if request.is_last_context_chunk:
                request.draft_tokens = [0] * (self.state.replay.tokens - 1)
        metadata = step.attn_metadata
        if not metadata.is_spec_decoding_enabled and trtllm.get_sm_version() not in MULTI_TOKEN_SMS:
            # Host fault, in 1.2.0rc1: for MTP, and on SM120, it leaves attention set for one token per
            # request.
            with replacing(get_sm_version=lambda: 90):
                _turn_on_drafts(metadata, len(self.state.replay.slots), self.state.replay.tokens - 1)

    def _work(self, original: Callable[..., Any], *, attn_metadata: Any, **kwargs: Any) -> Any:
        mode = attn_metadata.use_spec_decoding
        outputs = original(attn_metadata=attn_metadata, **kwargs)
        attn_metadata.use_spec_decoding = mode
        return outputs

    def _accept(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Takes the place of the host's method, whose arguments have another order in each worker."""
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        tokens, accepted = self.sampler.accept(given["logits"], given["spec_metadata"].draft_tokens)
        prompts = given["attn_metadata"].num_contexts
        if len(accepted) > prompts:
            self.state.commit(accepted[prompts:])
        return tokens, accepted


class NGramSpeculator(Speculator):
    """The host's usual sampler accepts tokens, with no overlap of steps."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._verified: Sequence[Any] = ()
        self._wanted_rows: Tensor | None = None
        model.model.register_forward_hook(self._keep_wanted_rows)

    def start(self, state: RecurrentState) -> None:
        super().start(state)
        replay = state.replay
        self._all_rows = torch.arange(len(replay.slots) * replay.tokens, device=replay.slots.device)
        state.after_each_step(self._commit)

    def prepare(self, step: Step) -> None:
        drafted = isinstance(mark_drafts(step.attn_metadata), WithDrafts)
        self._verified = [request for request in step.decodes if drafted and not request.is_cuda_graph_dummy]
        # Host fault: it computes logits for every token of a prompt, which takes GiB, and then picks rows.
        self._wanted_rows = step.spec_metadata.gather_ids if step.spec_metadata else None
        if self._wanted_rows is not None:
            step.spec_metadata.gather_ids = self._all_rows[: len(self._wanted_rows)]

    def _keep_wanted_rows(self, decoder: Any, args: tuple[Any, ...], hidden_states: Tensor) -> Tensor:
        return hidden_states if self._wanted_rows is None else hidden_states[self._wanted_rows]

    def _commit(self, update_resources: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        accepted = [1 + request.py_num_accepted_draft_tokens for request in self._verified]
        self._verified = ()
        if accepted:
            with torch.inference_mode():
                self.state.commit(torch.tensor(accepted, device=self.state.replay.slots.device))
        return update_resources(*args, **kwargs)
