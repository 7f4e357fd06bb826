"""Whether llama.cpp can run a model, and how much of it the GPU holds."""

from collections.abc import Iterator

from ...changes import ON_TRANSFORMERS, remove_option, set_option, together
from ...findings import Finding, error, note, size, warning
from ...planning.memory import RESERVE_BYTES
from ...planning.plan import Plan
from . import llama_server
from .slots import plan_slots

_YARN_BETAS = {"beta_fast": 32, "beta_slow": 1}


def geometry(plan: Plan) -> Iterator[Finding]:
    config, place = plan.checkpoint.config, plan.checkpoint.folder / "config.json"
    yarn = dict(config.yarn)
    needs = {
        "full attention in every Nth layer and the last": config.full_attention_interval is not None,
        "linear_key_head_dim and linear_value_head_dim to be equal": (
            config.linear_key_head_dim == config.linear_value_head_dim
        ),
        "YaRN's usual beta_fast and beta_slow": all(
            yarn.get(k, usual) == usual for k, usual in _YARN_BETAS.items()
        ),
    }
    for need, met in needs.items():
        if not met:
            yield error("geometry-unsupported", f"llama.cpp needs {need}", ON_TRANSFORMERS, place)


def memory(plan: Plan) -> Iterator[Finding]:
    slots, gpu = plan_slots(plan), plan.target.gpu
    if gpu and slots.room is not None and not slots.fits:
        message = (
            f"the weights and {slots.count} sequences of {slots.context} tokens take {size(slots.nbytes)}, "
            f"and {size(max(slots.room, 0))} are free on {gpu.name}: the rest runs on the CPU, slowly"
        )
        gpus = -(-slots.nbytes // max(gpu.memory_bytes - RESERVE_BYTES, 1))
        alone, more_gpus = set_option("max_batch_size", 1), set_option("tensor_parallel_size", gpus)
        fix = [alone, together(alone, remove_option("max_seq_len")), more_gpus]
        yield warning("gpu-offload-partial", message, fix)


def prompt_cache(plan: Plan) -> Iterator[Finding]:
    wish, since = plan.target.options.block_reuse, llama_server.SAFE_PROMPT_CACHE
    if wish is False or llama_server.build_number() >= since:
        return
    fault = f"before build {since}, llama.cpp's prompt cache aborts on a prompt that equals one that it holds"
    if wish:
        yield warning("block-reuse", fault, set_option("kv_cache_config.enable_block_reuse", False))
    else:
        yield note("block-reuse", f"prefix reuse is off: {fault}", f"install build {since} or later")
