"""Whether our own model can speculate as it is asked to, on a classic host."""

import json
from collections.abc import Iterator

from ....changes import NO_SPECULATION, ON_PYTORCH, set_option, together
from ....checkpoint.eagle3 import FIX, Eagle3Draft, read_draft
from ....checkpoint.files import is_hub_id, local_folder
from ....findings import Finding, Fix, Qwen35Error, error, note
from ....hosts.options.values import PLAIN_DRAFTING, SAVE_STATE, Backend
from ....planning.plan import Plan
from ..drafting import (
    BY_DECODING_TYPE,
    Drafting,
    captured_count,
    captured_layers,
    draft_kv_width,
    drafting,
)
from .parallel import tensor_parallel_instead
from .speculation import captured_layers_exist, mtp_head

_WITH_MTP = together(NO_SPECULATION, set_option("speculative_config.decoding_type", "MTP"))


def _unsupported(message: str, fix: Fix) -> Finding:
    return error("speculation-unsupported", message, fix)


def settings(plan: Plan) -> Iterator[Finding]:
    options = plan.target.options
    if options.speculation in (None, SAVE_STATE):
        return
    if plan.target.backend is not Backend.PYTORCH:
        message = "AutoDeploy can't undo recurrent state after a rejected draft"
        yield _unsupported(message, [ON_PYTORCH, NO_SPECULATION])
        return
    if options.speculation not in BY_DECODING_TYPE:
        message = f"nothing undoes recurrent state after a rejected {options.speculation} draft on this host"
        yield _unsupported(message, [_WITH_MTP, NO_SPECULATION])
    if options.speculation == "Eagle3" and not plan.target.host.eagle3_name:
        message = f"{plan.target.host} is not known to take the decoding_type Eagle3, and Eagle is the same"
        yield error("option-invalid", message, set_option("speculative_config.decoding_type", "Eagle"))
    for key in options.draft_variants:
        message = (
            f"speculation is of one model, one chain of a fixed length, and exact matches; {key} changes that"
        )
        yield _unsupported(message, set_option(f"speculative_config.{key}", json.dumps(PLAIN_DRAFTING[key])))
    if options.pp_size > 1:
        message = "only the last pipeline stage would know which drafts were accepted"
        yield _unsupported(message, [tensor_parallel_instead(plan), NO_SPECULATION])
    if options.attn_backend not in (None, "TRTLLM"):
        message = f"{options.attn_backend} attention can't verify drafts"
        yield _unsupported(message, set_option("attn_backend", "TRTLLM"))


def _matches_the_target(plan: Plan, draft: Eagle3Draft) -> Iterator[Finding]:
    config, ranks = plan.checkpoint.config, plan.target.options.tp_size
    for field in ("hidden_size", "vocab_size"):
        if (its := getattr(draft.config, field)) != (ours := getattr(config, field)):
            message = f"the draft's {field} is {its}, and the model's is {ours}"
            yield error("draft-mismatch", message, FIX, draft.folder)
    other_ways = [set_option("tensor_parallel_size", max(ranks // 2, 1)), _WITH_MTP, NO_SPECULATION]
    if draft.config.num_attention_heads % ranks or (draft.kv_heads % ranks and ranks % draft.kv_heads):
        message = f"the draft's heads can't be divided among {ranks} ranks"
        yield error("draft-mismatch", message, other_ways, draft.folder)
    elif (width := draft_kv_width(plan, draft)) % config.head_dim:
        message = (
            f"the draft's keys are {width} wide on a rank, and the KV cache that it shares with the model "
            f"holds multiples of {config.head_dim}"
        )
        yield error("draft-mismatch", message, other_ways, draft.folder)
    yield from captured_layers_exist(plan, captured_layers(plan, draft))
    if faults := draft.tensor_faults(count := captured_count(plan, draft)):
        message = f"the draft is not what its config.json and {count} captured layers call for: {faults}"
        yield error("draft-mismatch", message, FIX, draft.folder)


def _eagle3(plan: Plan) -> Iterator[Finding]:
    source = plan.target.options.draft_model
    if source is None:
        yield error("draft-invalid", "EAGLE3 needs a draft checkpoint", "speculative_model_dir: FOLDER")
    elif folder := local_folder(source):
        try:
            draft = read_draft(folder)
        except Qwen35Error as refused:
            yield from refused.findings
        else:
            yield from _matches_the_target(plan, draft)
    elif is_hub_id(source):
        message = (
            f"the draft {source} is not on this machine, so it was not read, and its memory is not counted"
        )
        yield note("not-checked", message, f"hf download {source}")
    else:
        yield error("draft-invalid", f"the draft {source} is not a folder", "speculative_model_dir: FOLDER")


def draft(plan: Plan) -> Iterator[Finding]:
    if drafting(plan) is Drafting.MTP:
        yield from mtp_head(plan)
    elif drafting(plan) is Drafting.EAGLE3:
        yield from _eagle3(plan)
