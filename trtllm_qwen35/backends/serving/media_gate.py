"""On both of the host's backends: an image reaches the model in its place, or is refused with the reason."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from ...checkpoint.checkpoint import cached_checkpoint
from ...findings import Qwen35Error, refusal
from ...hosts.options.values import Backend
from ...planning.target import Target
from ...planning.vision import why_no_images
from ..media import PLACEHOLDERS

_PARTS = {"image_url": PLACEHOLDERS["image"], "video_url": PLACEHOLDERS["video"]}


class Gate:
    """Kept on an `LLM` of ours, and on its server's config."""

    def __init__(self, folder: Any, backend: Backend) -> None:
        self.folder, self.target = folder, Target(backend)

    @functools.cached_property
    def reason(self) -> str | None:
        return why_no_images(cached_checkpoint(self.folder), self.target)

    def admit_media(self) -> None:
        if self.reason:
            raise refusal(
                "media-refused", f"images and video are not accepted: {self.reason}", "send text only"
            )


def _invalid_part(kind: object) -> Qwen35Error:
    message = f"a message has a part of type {kind!r:.40} that Qwen3.5 can't take, or that has no url"
    return refusal("media-invalid", message, 'send text, or {"type": "image_url", "image_url": {"url": ...}}')


def _is_text(part: Any) -> bool:
    return isinstance(part, str) or part.get("type") == "text"


def _inline(content: Any) -> str:
    """As Qwen3.5's chat template writes a list of parts."""
    if not isinstance(content, list):
        return content or ""
    return "".join(p if isinstance(p, str) else _PARTS.get(p["type"]) or p.get("text") or "" for p in content)


def parse_with_media(gate: Gate, parse: Callable[[list[Any]], Any], messages: Any) -> Any:
    """Host faults: it moves images ahead of the text, repeats them in later turns, and skips bad parts."""
    messages = [dict(message) for message in messages]
    media = []
    for message in messages:
        if not isinstance(message.get("content"), str | None):
            message["content"] = list(message["content"])  # validation leaves a one-shot iterator
            media += [part for part in message["content"] if not _is_text(part)]
    for part in media:  # before the host fetches anything
        kind = part.get("type")
        if kind not in _PARTS:
            raise _invalid_part(kind)
        gate.admit_media()
        if not (isinstance(part.get(kind), Mapping) and part[kind].get("url")):
            raise _invalid_part(kind)
    parsed = parse(messages)
    if media:
        for turn, message in zip(parsed[0], messages, strict=True):
            turn["content"] = _inline(message.get("content"))
    return parsed


def refuse_unseen_media(gate: Gate, inputs: Mapping[str, Any]) -> None:
    """The host's text processor would answer as if it had seen the images."""
    # AutoDeploy also takes a conversation here.
    contents = [message.get("content") for message in inputs.get("messages") or ()]
    has_parts = any(not _is_text(part) for parts in contents if isinstance(parts, list) for part in parts)
    if has_parts or inputs.get("multi_modal_data") or inputs.get("multi_modal_embeddings"):
        gate.admit_media()
    if inputs.get("multi_modal_embeddings"):
        raise refusal("media-invalid", "ready-made embeddings are not accepted", "pass multi_modal_data")
    if inputs.get("multi_modal_data") and inputs.get("prompt") and "prompt_token_ids" in inputs:
        message = "given both prompt and prompt_token_ids, the host would ignore the images"
        raise refusal("media-invalid", message, "pass only one of them")
