"""The sampling settings of `generation_config.json`, which stand in for those that a request leaves out."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..findings import refusal
from .files import Json, read_optional_json

FILE = "generation_config.json"
Temperature = Annotated[float, Field(ge=0)]
Probability = Annotated[float, Field(ge=0, le=1)]
TopK = Annotated[int, Field(ge=-1)]
RepetitionPenalty = Annotated[float, Field(gt=0)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class GenerationConfig(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)

    do_sample: bool | None = None
    max_new_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    repetition_penalty: RepetitionPenalty | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None

    @property
    def sampling(self) -> Json:
        """The settings that the file has, under the names that requests use."""
        settings = self.model_dump(exclude={"do_sample", "max_new_tokens"}, exclude_none=True)
        if self.do_sample is None:
            return settings
        return {"temperature": 1.0} | settings if self.do_sample else settings | {"temperature": 0.0}


def read_generation_config(folder: Path) -> GenerationConfig:
    try:
        return GenerationConfig.model_validate(read_optional_json(folder / FILE))
    except ValidationError as invalid:
        fault = invalid.errors()[0]
        key, rule = fault["loc"][0], fault["msg"].replace("Input", "it")
        message = f"{key} is {fault['input']!r:.40} in {FILE}, and {rule}"
        raise refusal("config-invalid", message, f"correct or remove {key}", folder / FILE) from None
