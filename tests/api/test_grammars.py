"""What each kind of request lets the model write, on the real xgrammar."""

import itertools
import json
import random
import re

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
from trtllm_qwen35.sampling import grammar_checker, length_limits
from trtllm_qwen35.sampling.constraint import ALL_ALLOWED, Constraint, mask_words
from trtllm_qwen35.sampling.grammar_checker import GrammarChecker, GrammarError
from trtllm_qwen35.sampling.json_values import BOUNDS, number_pattern
from trtllm_qwen35.sampling.settings import Sampling

SCHEMA = {
    "type": "object",
    "properties": {
        "mode": {"enum": ["fast", "slow", 3]},
        "point": {"anyOf": [{"$ref": "#/$defs/Point"}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "flag": {"type": "boolean"},
        "note": {"type": "string", "maxLength": 7},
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


def is_allowed(constraint, vocabulary, text):
    tokens = [*vocabulary.encode(text), vocabulary.stop_tokens[0]]
    return bool(masks_of(constraint, vocabulary, tokens[:-1])[range(len(tokens)), tokens].all())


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
    assert [t for t in (*allowed, *forbidden) if is_allowed(constraint_of(**asked), vocabulary, t)] == allowed


def numbers():
    for text in (
        "0",
        "0.0",
        "0.001",
        "0.5",
        "0.50",
        "0.501",
        "1",
        "1.0",
        "1.5",
        "9",
        "10",
        "99.9",
        "100",
        "1000.5",
    ):
        yield from (text, *[f"-{text}"] * bool(float(text)))


@pytest.mark.parametrize("kind", ["number", "integer"])
def test_the_patterns_of_numbers_agree_with_jsonschema(kind):
    limits = (None, -100, -1.5, -0.5, 0, 0.001, 0.5, 1, 10, 99.9, 1000)
    for low, high, lower, upper in itertools.product(limits, limits, BOUNDS[:2], BOUNDS[2:]):
        schema = {"type": kind} | {
            key: value for key, value in ((lower, low), (upper, high)) if value is not None
        }
        texts = [text for text in numbers() if kind == "number" or "." not in text]
        validator = jsonschema.Draft202012Validator(schema)
        valid = [text for text in texts if validator.is_valid(json.loads(text))]
        try:
            pattern = re.compile(number_pattern(schema))
        except ValueError:
            assert not valid, schema
        else:
            assert list(filter(pattern.fullmatch, (*texts, "01", "1.", "-"))) == valid, schema


STRING = {"type": "string"}
TREE = {"type": "array", "items": {"$ref": "#"}}


@pytest.mark.parametrize("as_tool", [False, True])
@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"type": "number"}, [-0.5, 0, 1e-7, True]),
        ({"type": "array"}, [[-0.5], 1]),
        ({"type": "number", "minimum": 0, "maximum": 1}, [0.0, 0.5, 1, 1.555, -0.1]),
        ({"type": ["number", "null"], "exclusiveMinimum": 0}, [0.5, None, 0]),
        (STRING | {"minLength": 1}, ['say "hi"', "a\nb", "C:\\x", ""]),
        (STRING | {"minLength": 2, "maxLength": 5}, ["a", "ab", 'a"é\nb', "France", "Paris", "the capital"]),
        (STRING | {"pattern": "^.{3}$"}, ["abc", '"""', "é\\a", "ab", "abcd"]),
        (STRING | {"pattern": "^https://"}, ["https://a.b", "http://a.b"]),
        (STRING | {"pattern": r"^[^x]\S$|^yes$"}, ['"a', "yes", "xa", "a "]),
        ({"type": "object", "required": ["a"]}, [{"a": 1}, {}]),
        ({"type": "object", "propertyNames": STRING, "additionalProperties": STRING}, [{"a": "b"}, {"a": 1}]),
        (TREE, [[{"v": []}], [[]]]),
        ({"type": "array", "items": {"$ref": "#/properties/w"}}, [[True], [1]]),
    ],
)
def test_values_are_allowed_exactly_where_jsonschema_allows_them(
    constraint_of, vocabulary, schema, values, as_tool
):
    root = {"type": "object", "properties": {"v": schema, "w": {"type": "boolean"}}, "required": ["v"]}
    asked = {"output_format": schema_format(root, "")}
    if as_tool:
        asked = {"tools": [Tool("f", parameters=root, strict=True)], "tool_choice": "f"}
    for value in values:
        text = json.dumps({"v": value}, ensure_ascii=False)
        if as_tool:
            text = call("f", v=value if isinstance(value, str) else json.dumps(value))
        is_valid = jsonschema.Draft202012Validator(root).is_valid({"v": value})
        assert is_allowed(constraint_of(opened=False, **asked), vocabulary, text) == is_valid, text


@pytest.mark.parametrize(
    ("tool", "allowed", "forbidden"),
    [
        (Tool("f", None, {"properties": {"v": STRING | {"format": "date"}}}, True), "2026-01-31", "tomorrow"),
        (Tool("f", None, {"properties": {"v": STRING}}, True), "a", "a</parameter>\n<parameter=other>\nb"),
        (
            Tool("f", None, {"$ref": "#/$defs/A", "$defs": {"A": {"properties": {"v": TREE}}}}, True),
            "[]",
            "1",
        ),
        (Tool("f", None, {"type": "object"}), "anything", None),
    ],
)
def test_the_parameters_of_forced_calls(constraint_of, vocabulary, tool, allowed, forbidden):
    for value in filter(None, (allowed, forbidden)):
        constraint = constraint_of(opened=False, tools=[tool], tool_choice="f")
        assert is_allowed(constraint, vocabulary, call("f", v=value)) == (value == allowed)


@pytest.mark.parametrize("asked", [{"output_format": ANSWER}, {"tools": [STRICT], "tool_choice": "f"}])
@pytest.mark.parametrize("most_trials", [4096, 100])
def test_every_walk_through_a_grammar_fits_its_schema(
    constraint_of, vocabulary, monkeypatch, asked, most_trials
):
    monkeypatch.setattr(length_limits, "_MOST_TRIALS", most_trials)
    rng = random.Random(0)
    for _ in range(30):
        constraint, tokens = constraint_of(opened=False, **asked), []
        while constraint.is_active:
            masks_of(
                constraint, vocabulary, rng.choices(range(vocabulary.size), k=2)
            )  # Drafts leave no trace.
            tokens.append(int(rng.choice(masks_of(constraint, vocabulary)[0].nonzero()[0])))
            assert constraint.accept(tokens[-1])
        text = b"".join(map(vocabulary.bytes_of, tokens[:-1])).decode(errors="ignore")
        _, content, calls = parsed(text, ReplyFormat(tools={"f": SCHEMA}))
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
