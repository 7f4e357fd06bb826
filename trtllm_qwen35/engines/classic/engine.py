"""What planning knows of our model on the PyTorch backend."""

from dataclasses import replace

from ...checkpoint.inventory import Inventory
from ...findings import size
from ...planning.footprint import basic_memory
from ...planning.memory import Memory
from ...planning.plan import Check, Plan
from ...planning.snapshots import pool_slabs
from ...planning.target import Target
from ..base import Capacity
from ..trtllm.checks import drafting, options
from ..trtllm.drafting import draft_kv_heads, eagle3_bytes, replay_bytes
from ..trtllm.engine import OUR_MODEL_CHECKS, PYTORCH_CHECKS, TrtllmEngine, mixed_step_bytes, step_bytes
from . import reuse

_SAMPLER_BYTES = 9
"""For each sequence and each token of the vocabulary, the sampler keeps a count, a bias and a flag."""


class ClassicEngine(TrtllmEngine):
    fuses_projections = runs_mtp = True
    checks = (
        *OUR_MODEL_CHECKS,
        *PYTORCH_CHECKS,
        Check(drafting.draft, needs_release=True),
        Check(options.compiling, needs_release=True),
        Check(reuse.unavailable),
    )

    def resolve(self, plan: Plan) -> Target:
        """Turns on chunked prefill for prefix reuse: only a chunk's end has a recurrent state to keep."""
        if plan.reuses_prefixes:
            return plan.target.with_options(block_reuse=True, chunked_prefill=True)
        return plan.target

    def reuses_prefixes(self, plan: Plan) -> bool:
        return reuse.reuses_prefixes(plan)

    def capacity(self, plan: Plan) -> Capacity:
        found = super().capacity(plan)
        if not plan.reuses_prefixes:
            return found
        pool = size(plan.memory.snapshots * plan.target.options.tp_size)
        line = f"{sum(pool_slabs(plan))} snapshots of the state, in {pool} of pinned CPU memory"
        return found._replace(lines={**found.lines, "reuse": line})

    def inventories(self, plan: Plan) -> list[Inventory]:
        return [plan.checkpoint.tensors, *([plan.checkpoint.mtp_tensors] if plan.loads_mtp else [])]

    def memory(self, plan: Plan) -> Memory:
        basic = basic_memory(plan, draft_kv_heads(plan))
        return replace(
            basic,
            weights=basic.weights + eagle3_bytes(plan),
            state_per_sequence=basic.state_per_sequence + replay_bytes(plan),
            workspace_per_sequence=mixed_step_bytes(plan)
            + _SAMPLER_BYTES * plan.checkpoint.config.vocab_size,
            step=step_bytes(plan),
            snapshots=sum(pool_slabs(plan)) * plan.state.nbytes if plan.reuses_prefixes else 0,
        )
