"""How many sequences llama.cpp is started for, how long each may be, and what that takes."""

from dataclasses import dataclass, replace

from ...planning.memory import RESERVE_BYTES
from ...planning.plan import Plan

_SEQUENCES = 4
_CONTEXT, _SHORTEST_CONTEXT = 32768, 4096


@dataclass(frozen=True)
class Slots:
    count: int
    context: int
    state_per_sequence: int
    kv_per_token: int
    weights: int
    room: int | None
    """The memory of all the GPUs, less the runtime's share; None with no GPU."""

    @property
    def nbytes(self) -> int:
        """llama.cpp reserves every slot's whole context as it starts."""
        return self.weights + self.count * (self.state_per_sequence + self.context * self.kv_per_token)

    @property
    def fits(self) -> bool:
        return self.room is None or self.nbytes <= self.room


def plan_slots(plan: Plan) -> Slots:
    """Returns slots of the user's sizes. A context that the user did not set is halved until it fits."""
    gpu, options = plan.target.gpu, plan.target.options
    needs = plan.with_options(tp_size=1, pp_size=1).memory
    slots = Slots(
        count=options.max_batch_size or _SEQUENCES,
        context=options.max_seq_len or min(_CONTEXT, plan.checkpoint.config.longest_context),
        state_per_sequence=needs.state_per_sequence,
        kv_per_token=needs.kv_per_token,
        weights=needs.weights,
        room=(gpu.memory_bytes - RESERVE_BYTES) * options.tp_size * options.pp_size if gpu else None,
    )
    while not slots.fits and not options.max_seq_len and slots.context > _SHORTEST_CONTEXT:
        slots = replace(slots, context=slots.context // 2)
    return slots
