"""What our model drafts with on a classic host, and what that adds to its memory."""

import contextlib
import math
from enum import Enum

from ...checkpoint.eagle3 import Eagle3Draft, read_draft
from ...checkpoint.files import local_folder
from ...findings import Qwen35Error
from ...hosts.options.values import DTYPE_BYTES
from ...planning.plan import Plan


class Drafting(Enum):
    MTP = "MTP"
    EAGLE3 = "EAGLE3"
    NGRAM = "n-gram"


BY_DECODING_TYPE = {
    "MTP": Drafting.MTP,
    "Eagle": Drafting.EAGLE3,
    "Eagle3": Drafting.EAGLE3,
    "NGram": Drafting.NGRAM,
}
MULTI_TOKEN_SMS = (100, 103)
"""The SMs on which the host's usual attention kernel takes several tokens for each decoding request."""


def drafting(plan: Plan) -> Drafting | None:
    is_ours = plan.engine.runs_mtp and not plan.target.host.native
    return BY_DECODING_TYPE.get(plan.target.options.speculation or "") if is_ours else None


def eagle3_draft(plan: Plan) -> Eagle3Draft | None:
    """Returns the EAGLE3 draft, or None. A check reports one that is not on this machine or can't be read."""
    source = plan.target.options.draft_model
    if drafting(plan) is Drafting.EAGLE3 and source and (folder := local_folder(source)):
        with contextlib.suppress(Qwen35Error):
            return read_draft(folder)
    return None


def captured_layers(plan: Plan, draft: Eagle3Draft) -> tuple[int, ...] | None:
    """Returns the layers to capture, or None for the host's default, which is EAGLE3's usual three."""
    return plan.target.options.captured_layers or draft.captured_layers


def captured_count(plan: Plan, draft: Eagle3Draft) -> int:
    chosen = captured_layers(plan, draft)
    return len(set(chosen)) if chosen else 3


def draft_kv_width(plan: Plan, draft: Eagle3Draft) -> int:
    """Returns the width of the draft's keys on one rank."""
    return math.ceil(draft.kv_heads / plan.target.options.tp_size) * draft.head_dim


def draft_kv_heads(plan: Plan) -> list[int]:
    """Returns the heads of each KV layer of the draft over all ranks, counted in the target's head size."""
    config = plan.checkpoint.config
    if draft := eagle3_draft(plan):
        if draft.head_dim == config.head_dim:
            return [draft.kv_heads]
        return [draft_kv_width(plan, draft) // config.head_dim * plan.target.options.tp_size]
    return [config.num_key_value_heads] if plan.loads_mtp or drafting(plan) is Drafting.EAGLE3 else []


def eagle3_bytes(plan: Plan) -> int:
    """Returns one rank's bytes of the draft's weights, and of the hidden states that a step holds for it."""
    if (draft := eagle3_draft(plan)) is None:
        return 0
    options, captured = plan.target.options, captured_count(plan, draft)
    values = sum(
        math.prod(shape) // (1 if name == "fc.weight" or len(shape) == 1 else options.tp_size)
        for name, shape in draft.shapes(captured)
    )
    return (values + options.max_num_tokens * captured * draft.config.hidden_size) * DTYPE_BYTES[plan.dtype]


def replay_bytes(plan: Plan) -> int:
    """Returns the size of one sequence's replay buffers: each token's convolution inputs and its update."""
    state, tokens = plan.state, plan.target.options.draft_tokens + 1 if drafting(plan) else 0
    return tokens * (state.layers * state.conv_shape[0] * DTYPE_BYTES[plan.dtype] + state.update_bytes)
