"""The options that we set for the user, because the host's own would be wrong for this model."""

from collections.abc import Iterator
from typing import NamedTuple

from ...changes import set_option
from ...findings import Finding, note, size, warning
from ...hosts.options.values import KV, UNSET_BATCH_SIZE, Backend, Key
from ...planning.plan import Plan
from .traits import runs_own_model

_FIELDS = {
    "enable_chunked_prefill": "chunked_prefill",
    "enable_padding": "graph_padding",
    "free_gpu_memory_fraction": "memory_fraction",
    "max_batch_size": "max_batch_size",
    "max_seq_len": "max_seq_len",
}


class Default(NamedTuple):
    key: Key
    value: object
    finding: Finding
    """What to tell the user."""


def fitting_batch_size(plan: Plan) -> Iterator[Default]:
    if plan.target.options.max_batch_size is None:
        batch = plan.batch_size
        message = f"max_batch_size is {batch}, so that the recurrent state fits"
        fix = f"set max_batch_size, to any value but {UNSET_BATCH_SIZE}, to choose"
        yield Default(("max_batch_size",), batch, note("default-applied", message, fix))


def fitting_memory_fraction(plan: Plan) -> Iterator[Default]:
    """Lowers a memory fraction that is too high, even a chosen one, as `trtllm-serve` always passes one."""
    needs, given = plan.memory, plan.target.options.memory_fraction
    batch = plan.batch_size
    largest = needs.largest_fraction(batch)
    if 0 < largest < given:
        step = f"a step with prompts and {batch} sequences needs {size(batch * needs.workspace_per_sequence)}"
        if needs.image_workspace:
            step += f", and the largest image {size(needs.image_workspace)},"
        message = f"{step} that the host does not count, and free_gpu_memory_fraction {given} leaves less"
        if not runs_own_model(plan.target):
            message += f", so it is lowered to {largest}"
        fix = set_option(f"{KV}.free_gpu_memory_fraction", largest)
        yield Default((KV, "free_gpu_memory_fraction"), largest, warning("memory-headroom", message, fix))


def no_graph_padding(plan: Plan) -> Iterator[Default]:
    target = plan.target
    # The host's own fix for padding mistakes the slots of other pipeline stages' batches for free ones.
    safe = target.host.safe_graph_padding and (target.options.pp_size == 1 or runs_own_model(target))
    if target.options.graph_padding and not safe:
        message = (
            "CUDA graph padding is off, because this host's padding rows overwrite other requests' state"
        )
        fix = set_option("cuda_graph_config.enable_padding", False)
        yield Default(("cuda_graph_config", "enable_padding"), False, warning("graph-padding", message, fix))


def _no_graphs_with_vanilla(plan: Plan) -> Iterator[Default]:
    """Host fault: it captures this backend too, which takes lengths and blocks from Python lists."""
    if plan.target.options.attn_backend == "VANILLA":
        message = "CUDA graphs are off, because with attn_backend VANILLA they attend to the wrong tokens"
        yield Default(("cuda_graph_config",), None, note("default-applied", message, "attn_backend: TRTLLM"))


def _no_overlap_with_pauses(plan: Plan) -> Iterator[Default]:
    if plan.target.options.pauses_requests and not plan.target.host.pauses_after_sampling:
        message = "overlapped steps are off, because with them this host repeats a paused request's token"
        fix = "scheduler_config: {capacity_scheduler_policy: GUARANTEED_NO_EVICT}"
        yield Default(("disable_overlap_scheduler",), True, note("default-applied", message, fix))


def _prefix_reuse(plan: Plan) -> Iterator[Default]:
    if plan.reuses_prefixes:
        message = "prefix reuse is on, with chunked prefill"
        fix = f"{KV}.enable_block_reuse: false turns it off, and TRTLLM_QWEN35_SNAPSHOT_GIB sizes its pool"
        yield Default(("enable_chunked_prefill",), True, note("default-applied", message, fix))


def _longest_prompt(plan: Plan) -> Iterator[Default]:
    """Sets `max_seq_len` to the longest prompt that fits a step. AutoDeploy's own 512 cuts replies short."""
    options = plan.target.options
    if options.max_seq_len is None:
        length = min(plan.checkpoint.config.max_position_embeddings, options.max_num_tokens)
        message = f"max_seq_len is {length}, the longest prompt that can run"
        yield Default(("max_seq_len",), length, note("default-applied", message, "set max_seq_len to choose"))


def classic_defaults(plan: Plan) -> list[Default]:
    """Returns the defaults of our model, on either of the host's backends."""
    defaults = [*_prefix_reuse(plan), *_no_overlap_with_pauses(plan), *fitting_batch_size(plan)]
    if plan.target.backend is Backend.AUTODEPLOY:
        return [*defaults, *_longest_prompt(plan)]
    defaults += fitting_memory_fraction(plan)
    return [*defaults, *no_graph_padding(plan), *_no_graphs_with_vanilla(plan)]


def with_defaults(plan: Plan) -> Plan:
    """Returns the plan as the workers carry it out."""
    values = {default.key[-1]: default.value for default in classic_defaults(plan)}
    return plan.with_options(**{field: values[key] for key, field in _FIELDS.items() if key in values})
