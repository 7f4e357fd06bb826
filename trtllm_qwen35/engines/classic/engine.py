"""What planning knows of our model on the PyTorch backend."""

from dataclasses import replace

from ...checkpoint.inventory import Inventory
from ...planning.footprint import basic_memory
from ...planning.memory import Memory
from ...planning.plan import Check, Plan
from ..trtllm.checks import drafting, options
from ..trtllm.drafting import draft_kv_heads, eagle3_bytes, replay_bytes
from ..trtllm.engine import OUR_MODEL_CHECKS, PYTORCH_CHECKS, TrtllmEngine, mixed_step_bytes, step_bytes

_SAMPLER_BYTES = 9
"""For each sequence and each token of the vocabulary, the sampler keeps a count, a bias and a flag."""


class ClassicEngine(TrtllmEngine):
    fuses_projections = runs_mtp = True
    checks = (
        *OUR_MODEL_CHECKS,
        *PYTORCH_CHECKS,
        Check(drafting.draft, needs_release=True),
        Check(options.compiling, needs_release=True),
    )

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
        )
