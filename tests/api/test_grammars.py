"""What each kind of request lets the model write, on the real xgrammar."""

import json
import random

import jsonschema
import numpy as np
import pytest

from tests.api.support import vocabulary_of
from tests.api.test_reply_parser import call, parsed
from trtllm_qwen35.api.conversation import Conversation, Tool, ToolChoice
from trtllm_qwen35.api.errors import BadRequest
from trtllm_qwen35.api.grammars import reply_grammar, schema_format
from trtllm_qwen35.api.reply_parser import ReplyFormat
from trtllm_qwen35.checkpoint.chat_template import ToolCalls
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL
from trtllm_qwen35.sampling import grammar_checker
from trtllm_qwen35.sampling.constraint import ALL_ALLOWED, Constraint, mask_words
from trtllm_qwen35.sampling.grammar_checker import GrammarChecker, GrammarError
from trtllm_qwen35.sampling.settings import Sampling

SCHEMA = {
    "type": "object",
    "properties": {
        "mode": {"enum": ["fast", "slow", 3]},
        "point": {"anyOf": [{"$ref": "#/$defs/Point"}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "flag": {"type": "boolean"},
    },
    "required": ["mode", "point"],
    "additionalProperties": False,
    "$defs": {
        "Point": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "maxItems": 2}
    },
}
STRICT = Tool("f", parameters=SCHEMA, strict=True)
LOOSE = Tool("g", parameters={"properties": {"text": {"type": "string"}}, "required": ["text"]})
GOOD, BAD, FREE = (
    call("f", mode="fast", point="[1, 2]"),
    call("f", mode="other", point="null"),
    call("g", text="<a>\n"),
)
ANSWER = schema_format(SCHEMA, "response_format")
JSON = json.dumps({"mode": 3, "point": None})


@pytest.fixture(scope="module")
def vocabulary():
    return vocabulary_of(EXAMPLE_MODEL)


@pytest.fixture(scope="module")
def checker(vocabulary):
    return GrammarChecker(vocabulary.source)


@pytest.fixture(scope="module")
def constraint_of(vocabulary, checker):
    def make(syntax=ToolCalls.XML, opened=True, optional=False, **asked):
        grammar = checker.checked(
            reply_grammar(Conversation([], **asked), syntax, opened=opened, optional=optional)
        )
        return Constraint(Sampling(grammar=grammar, stop_tokens=vocabulary.stop_tokens), vocabulary.source)

    return make


def masks_of(constraint, vocabulary, drafts=()):
    masks = np.full((1 + len(drafts), mask_words(vocabulary.size)), ALL_ALLOWED, dtype=np.int32)
    constraint.fill_masks(masks, drafts)
    return np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little")[:, : vocabulary.size]


@pytest.mark.parametrize(
    ("asked", "allowed", "forbidden"),
    [
        (
            {"output_format": ANSWER},
            [
                f"Hm</think>\n\n{JSON}",
                "</think>" + JSON.replace(" ", ""),
                "</think>" + json.dumps(json.loads(JSON), indent=2),
            ],
            ["Hm", JSON, "</think>{}", "</think>{" + " " * 50 + JSON[1:]],
        ),
        ({"output_format": ANSWER, "opened": False}, [JSON], [f"<think></think>{JSON}"]),
        (
            {"output_format": ANSWER, "opened": False, "optional": True},
            [JSON, f"<think>a</think>{JSON}"],
            ["a"],
        ),
        (
            {"tools": [STRICT, LOOSE]},
            [
                "</think>No.",
                f"{BAD}</think>So.\n{GOOD}\n{FREE}",
                f"Not closed.{GOOD}",
                f"</think>{call('g')}",
            ],
            [f"</think>{BAD}", f"Not closed.{BAD}", f"</think>{call('h')}"],
        ),
        (
            {"tools": [STRICT, LOOSE], "tool_choice": ToolChoice.REQUIRED},
            [f"</think>\n\n{GOOD}\n{FREE}"],
            ["</think>No.", "</think>", f"</think>{call('g')}"],
        ),
        (
            {"tools": [STRICT, LOOSE], "tool_choice": "g"},
            [f"</think>{FREE}"],
            [f"</think>{GOOD}", f"</think>{FREE}\n{FREE}"],
        ),
        (
            {"tools": [LOOSE], "tool_choice": ToolChoice.NONE},
            ["<<tool_cal é</think><tool>"],
            [f"</think><{FREE}"],
        ),
        (
            {"tools": [LOOSE], "output_format": ANSWER},
            [f"</think>{JSON}", f"</think>{FREE}\n{FREE}"],
            ["</think>No."],
        ),
        (
            {"tools": [STRICT], "tool_choice": "f", "syntax": ToolCalls.JSON},
            [f'</think><tool_call>\n{{"name": "f", "arguments": {JSON}}}\n</tool_call>'],
            [f"</think>{GOOD}"],
        ),
    ],
)
def test_what_is_allowed(constraint_of, vocabulary, asked, allowed, forbidden):
    def is_allowed(text):
        tokens = [*vocabulary.encode(text), vocabulary.stop_tokens[0]]
        return bool(
            masks_of(constraint_of(**asked), vocabulary, tokens[:-1])[range(len(tokens)), tokens].all()
        )

    assert [text for text in (*allowed, *forbidden) if is_allowed(text)] == allowed


@pytest.mark.parametrize("asked", [{"output_format": ANSWER}, {"tools": [STRICT], "tool_choice": "f"}])
def test_every_walk_through_a_grammar_fits_its_schema(constraint_of, vocabulary, asked):
    rng = random.Random(0)
    for _ in range(30):
        constraint, tokens = constraint_of(opened=False, **asked), []
        while constraint.is_active:
            masks_of(
                constraint, vocabulary, rng.choices(range(vocabulary.size), k=2)
            )  # Drafts leave no trace.
            tokens.append(int(rng.choice(masks_of(constraint, vocabulary)[0].nonzero()[0])))
            assert constraint.accept(tokens[-1])
        _, content, calls = parsed(vocabulary.decode(tokens[:-1]), ReplyFormat(tools={"f": SCHEMA}))
        jsonschema.validate(calls[0][1] if "tools" in asked else json.loads(content), SCHEMA)


def test_a_keyword_that_xgrammar_would_ignore_is_refused():
    with pytest.raises(BadRequest, match="uniqueItems"):
        schema_format({"properties": {"a": {"anyOf": [{"uniqueItems": True}]}}}, "response_format")
    schema_format({"properties": {"not": {"type": "string"}, "if": {"const": {"not": 1}}}}, "response_format")


def test_a_grammar_that_takes_too_long_is_refused_and_the_next_is_compiled(vocabulary, monkeypatch):
    monkeypatch.setattr(grammar_checker, "TIME_LIMIT_SECONDS", 0.5)
    checker = GrammarChecker(vocabulary.source)
    huge = {"type": "object", "properties": {f"key{number}": {"type": "string"} for number in range(40_000)}}
    with pytest.raises(GrammarError, match=r"more than 0\.5 seconds"):
        checker.checked(schema_format(huge, "").grammar)
    assert checker.checked({"type": "regex", "pattern": "a"})
