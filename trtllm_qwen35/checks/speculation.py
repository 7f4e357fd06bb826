"""Speculative decoding is lossless or refused: a rejected draft must not stay in the recurrent state."""

from collections.abc import Iterator, Sequence

from ..changes import (
    CLASSIC_RELEASE,
    NO_SPECULATION,
    ON_PYTORCH,
    Change,
    set_option,
    use_release,
)
from ..checkpoint.config import text_section
from ..findings import Finding, error, note, warning
from ..hosts.capabilities import SINCE
from ..hosts.options.values import Backend
from ..planning.memory import NATIVE_DRAFTS
from ..planning.plan import Plan
from .parallel import tensor_parallel_instead

SAVE_STATE = "SaveState"
FINAL_STATE = -1
_MTP_HOST = use_release(SINCE["mtp"])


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
    """For a layer that doesn't exist, or that its default names twice, the host reads unwritten memory."""
    count = plan.checkpoint.config.num_hidden_layers
    fix = f"list layers from 0 to {count - 1} in eagle3_layers_to_capture"
    if chosen is None:
        default = {1, count // 2 - 1, count - 4}
        if len(default) < 3 or min(default) < 0:
            yield error("capture-layers", f"{count} layers are too few for the host's default choice", fix)
    elif absent := sorted(layer for layer in chosen if not lowest <= layer < count):
        yield error("capture-layers", f"the model has no layer {', '.join(map(str, absent))}", fix)


def _needs(
    capability: str, has: bool | None, fault: str, way_out: Change = NO_SPECULATION
) -> Iterator[Finding]:
    fix = [way_out, use_release(SINCE[capability])]
    if has is None:
        yield warning("speculation-unsupported", f"this host may {fault}; {SINCE[capability].doubt}", fix)
    elif not has:
        yield error("speculation-unsupported", f"this host would {fault}", fix, forceable=True)


def _eagle3(plan: Plan) -> Iterator[Finding]:
    host = plan.target.host
    yield from _needs("eagle3", host.eagle3, "keep a rejected EAGLE3 draft in the recurrent state")
    if not plan.target.options.attention_dp:
        fault = "fail while it sizes the cache for an EAGLE3 draft without attention DP"
        way_out = set_option("enable_attention_dp", True) if host.eagle3 else NO_SPECULATION
        yield from _needs("eagle3_without_attention_dp", host.eagle3_without_attention_dp, fault, way_out)


def mtp_head(plan: Plan) -> Iterator[Finding]:
    if not plan.checkpoint.has_mtp:
        message = "MTP needs the original model's mtp.* tensors, which this checkpoint lacks"
        yield error("mtp-missing", message, NO_SPECULATION)


def native_drafting(plan: Plan) -> Iterator[Finding]:
    host, kind = plan.target.host, plan.target.options.speculation
    if kind in (None, SAVE_STATE):
        return
    if kind not in NATIVE_DRAFTS:
        message = f"this host is not known to undo recurrent state after a rejected {kind} draft"
        yield error("speculation-unsupported", message, NO_SPECULATION, forceable=True)
    elif kind == "MTP" and not host.mtp:
        yield error(
            "speculation-unsupported",
            f"{host} has no MTP for Qwen3.5",
            [NO_SPECULATION, _MTP_HOST, CLASSIC_RELEASE],
        )
    elif kind == "MTP":
        yield from mtp_head(plan)
    else:
        if kind == "DFlash":
            yield from _needs("dflash", host.dflash, "keep a rejected DFlash draft in the recurrent state")
        else:
            yield from _eagle3(plan)
        yield note("not-checked", "the draft model was not read, and its memory is not counted")


def absent_mtp(plan: Plan) -> Iterator[Finding]:
    checkpoint = plan.checkpoint
    named = text_section(checkpoint.raw_config).get("mtp_num_hidden_layers")
    if named and not checkpoint.has_mtp and plan.target.options.speculation != "MTP":
        message = "the config names an MTP head whose tensors are gone, as after any save by Transformers"
        yield note("mtp-missing", f"{message}. Only speculation needs them")
