"""The bodies that the server takes. A field that is not here, or a value that it can't honour, is refused."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from ....checkpoint.files import Json
from ....findings import Qwen35Error

TokenId = Annotated[StrictInt, Field(ge=0)]
_Count = Annotated[int, Field(ge=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stop = Annotated[str, Field(min_length=1)]
_Detail = Literal["auto", "high"]
_TopLogprobs = Annotated[int, Field(ge=0, le=20)]


class BadRequest(Exception):
    def __init__(self, field: str, reason: str) -> None:
        super().__init__(f"{field}: {reason}")
        self.field = field


def client_message(error: Qwen35Error) -> str:
    """Without the finding's place, a path on the server which is not the client's business."""
    return str(replace(error.findings[0], place=""))


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return {name: value for name, value in given.items() if value is not None}
        return given


class Echoed(Body):
    """What clients send back from earlier replies, their own or another server's, has more fields."""

    model_config = ConfigDict(extra="ignore")


class PlainText(Body):
    type: Literal["text"] = "text"


class StreamOptions(Body):
    include_usage: bool = False


class Request(Body):
    model: str = ""
    user: str = ""
    metadata: dict[str, str] = {}
    stream: bool = False
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: list[_Stop] | _Stop = []
    stop_token_ids: list[TokenId] = []
    ignore_eos: bool = False
    min_tokens: Annotated[int, Field(ge=0)] = 0


class ChoicesRequest(Request):
    n: Annotated[int, Field(ge=1, le=128)] = 1
    max_tokens: _Count | None = None
    stream_options: StreamOptions = StreamOptions()
    response_format: PlainText = PlainText()
    return_token_ids: bool = False


class CompletionRequest(ChoicesRequest):
    prompt: str | list[TokenId] | list[str] | list[list[TokenId]]
    logprobs: _TopLogprobs | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1


class ImageUrl(Echoed):
    url: str
    detail: _Detail = "auto"


class Part(Echoed):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "image_url", "input_image"]
    text: str | None = None
    image_url: ImageUrl | str | None = None
    detail: _Detail = "auto"


class CalledFunction(Echoed):
    name: str
    arguments: str | Json = ""


class ToolCall(Echoed):
    id: str = ""
    function: CalledFunction


class Message(Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Part] | str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None


class Function(Body):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"]
    function: Function


class ConversationRequest(Request):
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}
    store: Literal[False] = False


class ChatRequest(ConversationRequest, ChoicesRequest):
    messages: Annotated[list[Message], Field(min_length=1)]
    tools: list[Tool] = []
    max_completion_tokens: _Count | None = None
    reasoning_effort: str | None = None
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0


class FlatTool(Function):
    type: Literal["function"]


class Item(Echoed):
    """Of a Responses conversation. Which fields it has depends on its type."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: list[Part] | str | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: list[Part] | str = ""


class Reasoning(Body):
    effort: str | None = None


class TextOptions(Body):
    format: PlainText = PlainText()


class ResponsesRequest(ConversationRequest):
    input: Annotated[list[Item], Field(min_length=1)] | Annotated[list[Part], Field(min_length=1)] | str
    instructions: str | None = None
    tools: list[FlatTool | Tool] = []
    max_output_tokens: _Count | None = None
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()


class DecisionRequest(Body):
    model: str = ""
    state: str | Json | list[Any]
    questions: Annotated[dict[str, Json], Field(min_length=1, max_length=64)]
    assets: Annotated[Json, Field(max_length=0)] = {}
    """Images, which this route does not take."""
