"""Ways of dividing the model among GPUs that can't work."""

from collections.abc import Iterator

from ....changes import Change, set_option, together
from ....checkpoint.config import TextConfig
from ....findings import Finding, error
from ....planning.plan import Plan


def indivisible(config: TextConfig, ranks: int) -> str | None:
    keys = (
        "linear_num_key_heads",
        "num_attention_heads",
        "intermediate_size",
        "shared_expert_intermediate_size",
    )
    if config.num_key_value_heads % ranks and ranks % config.num_key_value_heads:
        return "num_key_value_heads"
    return next((key for key in keys if getattr(config, key) % ranks), None)


def tensor_parallel_instead(plan: Plan) -> Change:
    """Returns the change that uses the same GPUs for tensor parallelism, with no pipeline."""
    ranks = plan.target.options.tp_size * plan.target.options.pp_size
    return together(set_option("pipeline_parallel_size", 1), set_option("tensor_parallel_size", ranks))


def sizes(plan: Plan) -> Iterator[Finding]:
    config, options = plan.checkpoint.config, plan.target.options
    if key := indivisible(config, options.head_ranks):
        counts = range(1, min(config.linear_num_key_heads, 64) + 1)
        working = [count for count in counts if not indivisible(config, count)]
        message = f"tensor_parallel_size {options.tp_size} does not divide {key} ({getattr(config, key)})"
        nearest = sorted(working, key=lambda count: (abs(count - options.tp_size), -count))
        fix = [set_option("tensor_parallel_size", count) for count in nearest]
        yield error("parallel-size", message, fix)
    if config.num_experts % options.ep_size:
        message = f"moe_expert_parallel_size {options.ep_size} does not divide {config.num_experts} experts"
        yield error("parallel-size", message, set_option("moe_expert_parallel_size", 1))
    elif config.moe_intermediate_size % (ranks := options.expert_tp_size):
        message = f"{ranks} ranks do not divide moe_intermediate_size ({config.moe_intermediate_size})"
        fix = [set_option("moe_expert_parallel_size", options.tp_size), set_option("tensor_parallel_size", 1)]
        yield error("parallel-size", message, fix)
    if options.pp_size > config.num_hidden_layers:
        layers = config.num_hidden_layers
        message = f"pipeline_parallel_size {options.pp_size} is more than the {layers} layers"
        yield error("parallel-size", message, set_option("pipeline_parallel_size", layers))


def unsupported(plan: Plan) -> Iterator[Finding]:
    options = plan.target.options
    if options.attention_dp and options.tp_size > 1:
        message = "this host divides linear-attention state among ranks, which attention DP must not do"
        yield error("parallel-unsupported", message, set_option("enable_attention_dp", False))
    if options.cp_size > 1:
        message = "this host's linear-attention layers do not support context parallelism"
        yield error("parallel-unsupported", message, set_option("context_parallel_size", 1))
