"""The most tokens a second that a GPU's memory bandwidth allows. Real servers stay below it."""

from ..checkpoint.layout import EMBEDDING
from .footprint import text_model_bytes
from .plan import Plan


def tokens_a_second(plan: Plan, sequences: int) -> float | None:
    """Returns the upper bound, for steps that each read the weights once and every sequence's state.

    It counts no KV cache, no arithmetic and no traffic between GPUs. It assumes that experts are chosen
    evenly, and that every draft is accepted.
    """
    gpu, options, config = plan.target.gpu, plan.target.options, plan.checkpoint.config
    if gpu is None or gpu.bandwidth is None:
        return None
    sizes = {name: count for name, count in text_model_bytes(plan).items() if not name.startswith("mtp.")}
    if not config.tie_word_embeddings:
        del sizes[EMBEDDING]
    tokens = sequences * (options.tp_size if options.attention_dp else 1)
    experts = sum(sizes.get(module.name, 0) for module in plan.modules if module.is_experts)
    unused = (1 - config.num_experts_per_tok / config.num_experts) ** tokens if experts else 0
    step_bytes = sum(sizes.values()) - unused * experts + sequences * plan.memory.state_per_sequence
    stages_at_work = min(options.pp_size, sequences)
    return tokens * (options.draft_tokens + 1) * stages_at_work * gpu.bandwidth / step_bytes
