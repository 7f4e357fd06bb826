"""Tries each fused path once the weights are loaded, and before any CUDA graph is captured."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from tensorrt_llm._torch.distributed import allgather

from .....findings import log, logger, warning
from .....formats import PLAIN
from .....layers.humming.modules import RoundedLinear
from .....planning.choice import Provider
from .....planning.humming import TILE_COLUMNS
from .....sampling.fused import FusedSampler
from ..humming import use_humming
from ..layers import Attention, GatedDeltaNet
from ..moe import PackedMoeBlock
from . import trials, verdict
from .trials import Trial

BATCHES = (1, 8)
_SWITCH_OFF = "TRTLLM_QWEN35_FUSED=0"


class _Fuser:
    def __init__(self, model: Any, draft_tokens: int) -> None:
        self._model, self._like = model, torch.empty(0, dtype=model.config.torch_dtype, device="cuda")
        self._token_counts = sorted({1, 1 + draft_tokens})
        self.in_use: list[str] = []

    def _passes(self, name: str, lazy_trials: Iterable[Trial]) -> bool:
        """Runs a path's trials, and returns whether it passed on every rank.

        The ranks must agree, or they would sample different tokens and choose different experts.
        """
        fault, mapping = verdict.fault_of(lazy_trials), self._model.model_config.mapping
        failed = self._like.new_tensor([bool(fault)])
        if mapping.tp_size > 1 and allgather(failed, mapping, dim=0).any():
            fault = fault or "failed on another rank"
        if fault:
            message = f"the fused path for {name} {fault}, so it is not used"
            log([warning("kernel-rejected", message, f"please report this; {_SWITCH_OFF} skips the trial")])
        else:
            self.in_use.append(name)
        return not fault

    def gated_delta(self) -> None:
        layers = self._model.local_modules(GatedDeltaNet)

        def make_trials() -> Iterator[Trial]:
            layers[0].state.of_all_layers()
            for tokens, batch in itertools.product(self._token_counts, BATCHES):
                yield trials.gated_delta(layers[0], self._model.plan.state, tokens, batch)

        if layers and self._passes("linear attention", make_trials()):
            for layer in layers:
                layer.is_fused = True

    def attention(self) -> None:
        """Tries fused attention, unless the host applies RoPE in its kernel and so has no cos/sin table."""
        layers = [layer for layer in self._model.local_modules(Attention) if layer.rotary_emb is not None]
        lazy_trials = (trials.gated_attention(layers[0], batch) for batch in BATCHES)
        if layers and self._passes("attention", lazy_trials):
            for layer in layers:
                layer.fuse()

    def experts(self) -> None:
        blocks = self._model.local_modules(PackedMoeBlock)
        if blocks and self._passes("experts", (trials.routed_experts(blocks[0], n) for n in (1, 20))):
            for block in blocks:
                block.is_fused = True

    def sampling(self) -> None:
        sizes, vocab_size = itertools.product(self._token_counts, (1, 4)), self._model.config.vocab_size
        if self._passes("sampling", (trials.sampling(self._like, vocab_size, *size) for size in sizes)):
            self._model.sampler_class = FusedSampler

    def draft_head(self) -> None:
        """Rounds the MTP head to INT8, which halves the bytes that each draft token reads.

        The replies stay exact. A model that has no other use for Humming skips this, so that it does not wait
        for Humming's compiler.
        """
        plan, rounded = self._model.plan, {}
        plain = (
            module for module in plan.modules if module.name.startswith("mtp.") and module.runs_as is PLAIN
        )
        # The router and the shared expert's gate are too small to matter.
        wanted = (module for module in plain if not (module.is_experts or module.name.endswith("gate")))
        linears = [self._model.get_submodule(module.name) for module in wanted]
        linears = [linear for linear in linears if linear.weight.shape[1] % TILE_COLUMNS == 0]

        def make_trials() -> Iterator[Trial]:
            for linear in linears:
                rounded[linear] = RoundedLinear(linear.weight)
                yield from (trials.rounded_linear(linear.weight, rounded[linear], batch) for batch in BATCHES)

        if linears and plan.modules_of(Provider.HUMMING) and self._passes("an INT8 MTP head", make_trials()):
            for linear in linears:
                use_humming(linear, rounded[linear])


def fuse(model: Any, draft_tokens: int) -> None:
    fuser = _Fuser(model, draft_tokens)
    for step in (fuser.gated_delta, fuser.attention, fuser.experts, fuser.sampling, fuser.draft_head):
        step()
    torch.cuda.empty_cache()
    logger.info("fused on this GPU: %s", ", ".join(fuser.in_use) or "nothing")
