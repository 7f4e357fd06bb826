"""Ensures on both of the host's backends that an image reaches the model, or is refused with the reason."""

from collections.abc import Callable, Mapping
from typing import Any

from .....findings import refusal
from ..llm_api import our_model


def _has_media(inputs: Mapping[str, Any]) -> bool:
    contents = [message.get("content") for message in inputs.get("messages") or ()]  # AutoDeploy takes these.
    parts = [part for content in contents if isinstance(content, list) for part in content]
    has_parts = any(not isinstance(part, str) and part.get("type") != "text" for part in parts)
    return has_parts or bool(inputs.get("multi_modal_data") or inputs.get("multi_modal_embeddings"))


def refuse_unseen_media(
    original: Callable[..., Any], llm: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """Wraps `generate_async` and `preprocess`. The host's text processor would answer as if it saw images."""
    if (model := our_model(llm)) and isinstance(inputs, Mapping) and _has_media(inputs):
        if reason := model.plan.why_no_images:
            message = f"images and video are not accepted: {reason}"
            raise refusal("media-refused", message, "send text only")
        if inputs.get("multi_modal_embeddings"):
            raise refusal("media-invalid", "ready-made embeddings are not accepted", "pass multi_modal_data")
        if inputs.get("prompt") and "prompt_token_ids" in inputs:
            message = "given both prompt and prompt_token_ids, the host would ignore the images"
            raise refusal("media-invalid", message, "pass only one of them")
    return original(llm, inputs, *args, **kwargs)
