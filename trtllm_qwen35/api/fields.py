"""The fields that all protocols share. An unknown field, or a value that we can't honour, is refused."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator

from ..checkpoint.files import Json
from ..checkpoint.generation_config import Penalty, Probability, RepetitionPenalty, Temperature, TopK
from ..sampling.json_schema import as_list

TokenId = Annotated[StrictInt, Field(ge=0)]
Count = Annotated[int, Field(ge=1)]
CountOrZero = Annotated[int, Field(ge=0)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]], Field(max_length=64), BeforeValidator(as_list)
]
ToolName = Annotated[str, Field(pattern=r"^[^\s<>]([^<>\n]*[^\s<>])?$")]
NoEffect = Any
"""The type of a field that can't change the reply, and is accepted with any value."""


def refused(reason: str, *, unless: tuple[object, ...] = ()) -> AfterValidator:
    """Validates a field that we don't honour: only a value that asks for nothing, like false, passes."""

    def validate(value: Any) -> Any:
        if value and value not in unless:
            raise ValueError(reason)
        return value

    return AfterValidator(validate)


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return {name: value for name, value in given.items() if value is not None}
        return given


class Echoed(Body):
    """What clients send back from earlier replies, ours or another server's, may have more fields."""

    model_config = ConfigDict(extra="ignore")


class GenerationFields(Body):
    model: NoEffect = None
    user: NoEffect = None
    metadata: NoEffect = None
    service_tier: NoEffect = None
    safety_identifier: NoEffect = None
    prompt_cache_key: NoEffect = None
    prompt_cache_retention: NoEffect = None
    store: bool = True

    stream: bool = False
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    min_p: Probability | None = None
    repetition_penalty: RepetitionPenalty | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    prompt_ignore_length: CountOrZero = 0
    logit_bias: dict[CountOrZero, Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: Stops = []
    stop_token_ids: Annotated[list[TokenId], Field(max_length=256)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: CountOrZero = 0
    skip_special_tokens: bool = True
    add_special_tokens: bool = False
    truncate_prompt_tokens: Count | None = None
    cache_salt: Annotated[str, Field(pattern=r"\S")] | None = None


class ConversationFields(GenerationFields):
    chat_template: Annotated[str, Field(max_length=1 << 20)] | None = None
    chat_template_kwargs: Json = {}
    enable_thinking: bool | None = None
    thinking_token_budget: CountOrZero | None = None
    thinking_budget_tokens: CountOrZero | None = None
    """llama.cpp's name for `thinking_token_budget`."""
