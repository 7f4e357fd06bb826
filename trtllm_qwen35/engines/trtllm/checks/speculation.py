"""Speculative decoding is lossless or refused: a rejected draft must not stay in the recurrent state."""

from collections.abc import Iterator, Sequence

from ....changes import NO_SPECULATION, ON_PYTORCH, set_option
from ....checkpoint.config import text_section
from ....findings import Finding, error, note
from ....hosts.options.values import SAVE_STATE, Backend
from ....planning.plan import Plan
from .parallel import tensor_parallel_instead

FINAL_STATE = -1


def saving_states(plan: Plan) -> Iterator[Finding]:
    """SaveState drafts nothing: it writes hidden states to files."""
    options = plan.target.options
    if options.speculation != SAVE_STATE:
        return
    if plan.target.backend is not Backend.PYTORCH:
        yield error("capture-unsupported", "only the PyTorch backend saves hidden states", ON_PYTORCH)
    if options.chunked_prefill:
        message = "with chunked prefill, SaveState would write one chunk's states for the whole prompt"
        yield error("capture-unsupported", message, set_option("enable_chunked_prefill", False))
    if options.pp_size > 1:
        message = "SaveState can't collect states from several pipeline stages"
        yield error("capture-unsupported", message, tensor_parallel_instead(plan))
    yield from captured_layers_exist(plan, options.captured_layers, lowest=FINAL_STATE)


def captured_layers_exist(plan: Plan, chosen: Sequence[int] | None, lowest: int = 0) -> Iterator[Finding]:
    """Refuses a missing layer, or one that the default names twice: the host would read unwritten memory."""
    count = plan.checkpoint.config.num_hidden_layers
    fix = f"list layers from 0 to {count - 1} in eagle3_layers_to_capture"
    if chosen is None:
        default = {1, count // 2 - 1, count - 4}
        if len(default) < 3 or min(default) < 0:
            yield error("capture-layers", f"{count} layers are too few for the host's default choice", fix)
    elif absent := sorted(layer for layer in chosen if not lowest <= layer < count):
        yield error("capture-layers", f"the model has no layer {', '.join(map(str, absent))}", fix)


def mtp_head(plan: Plan) -> Iterator[Finding]:
    if not plan.checkpoint.has_mtp:
        message = "MTP needs the original model's mtp.* tensors, which this checkpoint lacks"
        yield error("mtp-missing", message, NO_SPECULATION)


def absent_mtp(plan: Plan) -> Iterator[Finding]:
    checkpoint = plan.checkpoint
    named = text_section(checkpoint.raw_config).get("mtp_num_hidden_layers")
    if named and not checkpoint.has_mtp and plan.target.options.speculation != "MTP":
        message = "the config names an MTP head whose tensors are gone, as after any save by Transformers"
        yield note("mtp-missing", f"{message}. Only speculation needs them")
