"""What `/v1/completions` and `/v1/chat/completions` share: a reply is a list of choices."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from ...checkpoint.files import Json
from ..conversation import OutputFormat
from ..errors import ApiError, BadRequest
from ..fields import Body, Count, GenerationFields, NoEffect, refused
from ..grammars import ANY_OBJECT, schema_format
from ..reply import Delta
from ..service import Service
from .exchange import Exchange, compact_json, data_event

_DONE = "data: [DONE]\n\n"
_SCHEMA_WRAPPER_KEYS = {"name", "description", "strict", "schema"}


class ResponseFormat(Body):
    """The types after the first three are the host's."""

    type: Literal["text", "json_object", "json_schema", "json", "regex", "ebnf", "structural_tag"] = "text"
    json_schema: Json | None = None
    bare_schema: Annotated[Json | None, Field(alias="schema")] = None
    regex: str | None = None
    ebnf: str | None = None
    format: Json | None = None

    def _required(self, name: str, value: Any) -> Any:
        if value is None:
            raise BadRequest(f"response_format.{name}", f"the type {self.type} needs this field")
        return value

    def _schema(self) -> Json:
        if self.type == "json_object":
            return self.bare_schema or ANY_OBJECT
        if self.type == "json":
            return self._required("schema", self.bare_schema)
        given = self._required("json_schema", self.json_schema)
        return given.get("schema") or ANY_OBJECT if set(given) <= _SCHEMA_WRAPPER_KEYS else given

    def output_format(self) -> OutputFormat | None:
        field = "response_format"
        match self.type:
            case "text":
                return None
            case "regex":
                return OutputFormat(field, {"type": "regex", "pattern": self._required("regex", self.regex)})
            case "ebnf":
                return OutputFormat(field, {"type": "grammar", "grammar": self._required("ebnf", self.ebnf)})
            case "structural_tag":
                return OutputFormat(field, self._required("format", self.format))
        return schema_format(self._schema(), field)


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: NoEffect = None


class ChoicesFields(GenerationFields):
    n: Annotated[int, Field(ge=1, le=128)] = 1
    max_tokens: Count | None = None
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()
    return_token_ids: bool = False
    echo: bool = False
    best_of: Count | None = None
    use_beam_search: Annotated[bool, refused("this model keeps no recurrent state for beams")] = False
    lora_request: Annotated[Any, refused("merge the adapter with `trtllm-qwen35 convert --base`")] = None
    disaggregated_params: Annotated[Any, refused("this server is not disaggregated")] = None
    # These act only with beam search, with a decaying top-p, or with a tokenizer of another kind.
    length_penalty: NoEffect = None
    early_stopping: NoEffect = None
    top_p_min: NoEffect = None
    spaces_between_special_tokens: NoEffect = None

    @model_validator(mode="after")
    def _all_replies_are_returned(self) -> "ChoicesFields":
        if self.best_of not in (None, self.n):
            raise BadRequest("best_of", "this server returns every reply that it samples; use n")
        return self


class Choices(Exchange):
    whole_object: str
    chunk_object: str

    def __init__(self, service: Service, request: ChoicesFields, id_prefix: str) -> None:
        self._service, self._options = service, request.stream_options
        self._wants_ids = request.return_token_ids
        self._heading = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": service.name,
        }
        self._chunk_start = "data: " + compact_json(self._heading | {"object": self.chunk_object})[:-1] + ","
        self._replies_per_prompt = request.n
        self._tokens = self._reasoning_tokens = 0
        self._cached_tokens: dict[int, int] = {}
        self._started: set[int] = set()

    @abstractmethod
    def _fields(self, delta: Delta, *, is_first: bool, is_chunk: bool) -> Json:
        """The fields of a choice that differ between the two routes."""

    def _choice(self, delta: Delta, is_chunk: bool) -> Json:
        if is_first := delta.reply not in self._started:
            self._started.add(delta.reply)
            self._cached_tokens.setdefault(delta.reply // self._replies_per_prompt, delta.cached_tokens)
        self._tokens += len(delta.tokens)
        choice = self._fields(delta, is_first=is_first, is_chunk=is_chunk)
        choice["index"], choice["finish_reason"] = delta.reply, delta.ending and delta.ending.reason
        if delta.ending:
            self._reasoning_tokens += delta.ending.reasoning_tokens
            choice["stop_reason"] = delta.ending.stop
            choice["avg_decoded_tokens_per_iter"] = delta.ending.tokens_per_step
        if self._wants_ids:
            choice["token_ids"] = [token.id for token in delta.tokens]
        return choice

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.job.prompt_tokens,
            "completion_tokens": self._tokens,
            "total_tokens": self.job.prompt_tokens + self._tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens.values())},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }

    def whole(self, replies: Sequence[Delta]) -> Json:
        choices = [self._choice(reply, is_chunk=False) for reply in replies]
        return self._heading | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def _chunk(self, fields: Json) -> str:
        return f"{self._chunk_start}{compact_json(fields)[1:]}\n\n"

    def events(self, delta: Delta) -> Iterator[str]:
        fields: Json = {"choices": [self._choice(delta, is_chunk=True)]}
        if self._options.continuous_usage_stats or (delta.ending and not self._options.include_usage):
            fields["usage"] = self._usage()
        yield self._chunk(fields)

    def closing(self) -> Iterator[str]:
        if self._options.include_usage:
            yield self._chunk({"choices": [], "usage": self._usage()})
        yield _DONE

    def error_events(self, error: ApiError) -> Iterator[str]:
        yield data_event(self.error_body(error))
        yield _DONE
