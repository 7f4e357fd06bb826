"""Options that AutoDeploy can't run."""

from collections.abc import Iterator

from ...changes import ON_PYTORCH, remove_option, set_option, together
from ...findings import Finding, error, note, warning
from ...planning.plan import Plan


def options(plan: Plan) -> Iterator[Finding]:
    given = plan.target.options
    if (ranks := max(given.tp_size, given.ep_size, given.pp_size)) > 1:
        message = (
            f"AutoDeploy can't divide this model among {ranks} GPUs: it takes no tensor_parallel_size, "
            "and with world_size it does not know these layers"
        )
        on_pytorch = [ON_PYTORCH]
        if given.world_size > 1:
            on_pytorch += [remove_option("world_size"), set_option("tensor_parallel_size", ranks)]
        sizes = {
            "world_size": given.world_size,
            "tensor_parallel_size": given.tp_size if given.tp_size != given.world_size else 1,
            "moe_expert_parallel_size": given.ep_size,
            "pipeline_parallel_size": given.pp_size,
        }
        on_one_gpu = [set_option(key, 1) for key, size in sizes.items() if size > 1]
        yield error("parallel-unsupported", message, [together(*on_pytorch), together(*on_one_gpu)])
    if given.max_seq_len and given.max_seq_len > given.max_num_tokens and not given.chunked_prefill:
        step = given.max_num_tokens
        message = f"max_seq_len is {given.max_seq_len}, but a prompt must fit in one step of {step} tokens"
        fix = [set_option("enable_chunked_prefill", True), set_option("max_num_tokens", given.max_seq_len)]
        yield warning("prompt-limit", message, fix)
    if plan.fp8_kv_cache and given.attn_backend in ("TORCH", "TRITON"):
        message = f"the KV cache is to be FP8, which attn_backend {given.attn_backend.lower()} can't read"
        yield error("kv-cache-unsupported", message, set_option("attn_backend", "flashinfer"))


def native_model(plan: Plan) -> Iterator[Finding]:
    yield note("not-checked", "this host's AutoDeploy has its own MoE model, whose limits were not checked")


def no_prefix_reuse(plan: Plan) -> Iterator[Finding]:
    message = "prefix reuse is off, because it needs the PyTorch backend"
    wish = plan.target.options.block_reuse
    if wish:
        fix = [ON_PYTORCH, set_option("kv_cache_config.enable_block_reuse", False)]
        yield warning("block-reuse", message, fix)
    elif wish is None:
        yield note("block-reuse", message)
