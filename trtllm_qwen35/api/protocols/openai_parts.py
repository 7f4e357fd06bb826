"""The content parts and the tools that OpenAI's chat and Responses routes both take."""

from typing import Annotated, Literal

from pydantic import Field

from ...checkpoint.files import Json
from ..conversation import Media, Tool
from ..errors import BadRequest
from ..fields import Body, Echoed, NoEffect, ToolName

_Detail = Literal["auto", "high", "original"]


class MediaUrl(Echoed):
    url: str
    detail: _Detail = "auto"


class Part(Echoed):
    type: Literal[
        "text",
        "input_text",
        "output_text",
        "reasoning_text",
        "refusal",
        "image_url",
        "input_image",
        "video_url",
    ]
    text: str | None = None
    refusal: str | None = None
    image_url: MediaUrl | str | None = None
    video_url: MediaUrl | str | None = None
    detail: _Detail = "auto"


Content = Annotated[list[Part | str] | str, Field(union_mode="left_to_right")]


def _read_part(part: Part | str, field: str) -> str | Media:
    if isinstance(part, str):
        return part
    if part.type in ("image_url", "input_image", "video_url"):
        kind, url = ("video", part.video_url) if part.type == "video_url" else ("image", part.image_url)
        if not (url := url.url if isinstance(url, MediaUrl) else url):
            raise BadRequest(field, f"a part of type {part.type!r} has no url")
        return Media(kind, url)
    if (text := part.refusal if part.type == "refusal" else part.text) is None:
        raise BadRequest(field, f"a part of type {part.type!r} has no text")
    return text


def read_content(content: list[Part | str] | str | None, field: str) -> list[str | Media]:
    return [_read_part(part, field) for part in ([content] if isinstance(content, str) else content or ())]


class Function(Body):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class FunctionTool(Body):
    type: Literal["function"]
    function: Function
    cache_control: NoEffect = None
