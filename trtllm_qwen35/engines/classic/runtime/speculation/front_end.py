"""In the process that makes the `LLM`: completes its `speculative_config`."""

from typing import Any

from .....checkpoint.files import find_folder, is_hub_id
from .....planning.plan import Plan
from ....trtllm.drafting import Drafting, captured_layers, drafting, eagle3_draft


def download_draft(args: Any) -> None:
    """Host fault: 1.2.0rc1 keeps a second copy of the draft's name, and takes it only as a folder."""
    source = getattr(args, "_speculative_model", None)
    if source and is_hub_id(source):
        folder = args._speculative_model = str(find_folder(source))
        args.speculative_config = args.speculative_config.model_copy(update={"speculative_model_dir": folder})


def configure(args: Any, plan: Plan) -> None:
    method, config = drafting(plan), args.speculative_config
    if method not in (Drafting.MTP, Drafting.EAGLE3):
        return
    changes: dict[str, Any] = {"max_total_draft_tokens": config.max_draft_len}
    # With this off, the host would log that it falls back to greedy decoding.
    changes["allow_advanced_sampling"] = True
    draft = eagle3_draft(plan)
    if draft and (layers := captured_layers(plan, draft)):  # the host ignores the draft's own list
        changes["eagle3_layers_to_capture"] = set(layers)
    known = {name: value for name, value in changes.items() if name in type(config).model_fields}
    args.speculative_config = config.model_copy(update=known)
    vars(args.speculative_config).pop("num_capture_layers", None)  # a cached property
