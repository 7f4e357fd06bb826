"""Validates a JSON object against a pydantic model, and reports the first fault as a finding."""

from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError
from pydantic_core import PydanticUseDefault

from ..findings import Qwen35Error, refusal
from .files import Json

Model = TypeVar("Model", bound=BaseModel)


def _default_if_null(value: object) -> object:
    if value is None:
        raise PydanticUseDefault
    return value


def _default_if_empty(value: object) -> object:
    return _default_if_null(value or None)


DEFAULT_IF_NULL = BeforeValidator(_default_if_null)
DEFAULT_IF_EMPTY = BeforeValidator(_default_if_empty)
Section = Annotated[dict[Any, Any], Field(default_factory=dict, description="an object"), DEFAULT_IF_EMPTY]


@dataclass(frozen=True)
class Validator:
    """The findings about one file. `fix` may mention `{key}`; `absent` is the word for a missing value."""

    code: str
    fix: str
    place: object
    absent: str = "missing"

    def invalid(self, values: Json, key: str, expected: str) -> Qwen35Error:
        found = f"{values[key]!r:.80}" if key in values else self.absent
        message = f"{key} is {found}, and must be {expected}"
        return refusal(self.code, message, self.fix.format(key=key), self.place)

    def parse(self, model: type[Model], values: Json) -> Model:
        """Each field of `model` needs a description that completes "must be"."""
        try:
            return model.model_validate(values)
        except ValidationError as cause:
            key = str(cause.errors()[0]["loc"][0])
            raise self.invalid(values, key, str(model.model_fields[key].description)) from None
