"""Models and options that the host can't run correctly."""

from collections.abc import Iterator

from ....changes import ON_TRANSFORMERS, remove_option, set_option
from ....findings import Finding, error, note, warning
from ....planning.plan import Plan
from ..defaults import no_graph_padding
from ..kv_cache import may_add_chunks

_GRID_LIMIT = 65535  # CUDA's limit on the grid axis that has a block for each sequence and head


def geometry(plan: Plan) -> Iterator[Finding]:
    config, place = plan.checkpoint.config, plan.checkpoint.folder / "config.json"
    if config.full_attention_interval is None:
        message = (
            "the host's cache needs full attention in every Nth layer and the last, and layer_types differs"
        )
        yield error("geometry-unsupported", message, ON_TRANSFORMERS, place)
    if config.linear_key_head_dim != config.linear_value_head_dim:
        message = "the host's cache needs linear_key_head_dim and linear_value_head_dim to be equal"
        yield error("geometry-unsupported", message, ON_TRANSFORMERS, place)


def features(plan: Plan) -> Iterator[Finding]:
    options = plan.target.options
    if options.max_beam_width > 1:
        message = "this host keeps no recurrent state for beams"
        yield error("beam-search-unsupported", message, set_option("max_beam_width", 1))
    if options.lora:
        message = (
            "this host would silently ignore LoRA adapters on this model; "
            "`trtllm-qwen35 convert ADAPTER OUT --base BASE` merges one"
        )
        yield error("lora-unsupported", message, remove_option("lora_config"))
    for key in options.cache_transfers:
        message = f"with {key}, this host moves the KV cache without the recurrent state, and answers wrongly"
        yield error("disaggregation-unsupported", message, remove_option(key))


def compiling(plan: Plan) -> Iterator[Finding]:
    if plan.target.options.torch_compile:
        message = "torch.compile can't trace this host's linear attention, which reads values from the GPU"
        yield error("compile-unsupported", message, remove_option("torch_compile_config"), forceable=True)


def batch_limit(plan: Plan) -> Iterator[Finding]:
    options = plan.target.options
    heads = max(plan.checkpoint.config.linear_num_value_heads // options.head_ranks, 1)
    largest = _GRID_LIMIT // heads
    if (options.max_batch_size or 0) > largest:
        message = (
            f"max_batch_size is {options.max_batch_size}, and with {heads} value heads a GPU "
            f"the host's linear-attention kernels take {largest} sequences at most"
        )
        yield error("option-invalid", message, set_option("max_batch_size", largest))


def dtype(plan: Plan) -> Iterator[Finding]:
    if plan.dtype == "float32":
        message = "the host's GPU kernels take no float32"
        yield error("option-invalid", message, set_option("dtype", "bfloat16"), forceable=True)


def graph_padding(plan: Plan) -> Iterator[Finding]:
    return (default.finding for default in no_graph_padding(plan))


def long_prompts(plan: Plan) -> Iterator[Finding]:
    options = plan.target.options
    longest = options.max_seq_len or plan.checkpoint.config.longest_context
    if longest > options.max_num_tokens and not options.chunked_prefill:
        limit = options.max_num_tokens
        message = (
            f"prompts of more than max_num_tokens ({limit}) are rejected, though the context is {longest}"
        )
        # Only a length that the user asked for is a broken expectation.
        report = warning if options.max_seq_len else note
        fix = [set_option("enable_chunked_prefill", True)] if may_add_chunks(plan) else []
        fix.append(set_option("max_seq_len", limit))
        yield report("prompt-limit", message, fix)
