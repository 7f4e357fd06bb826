"""The reply parser, and the text that reaches it."""

import json
import random

import pytest

from tests.api.support import Dictated, events_of, post, serving, vocabulary_of
from trtllm_qwen35.api.arguments import ArgumentType
from trtllm_qwen35.api.detokenizer import Detokenizer
from trtllm_qwen35.api.fields import GenerationFields
from trtllm_qwen35.api.reply_parser import Kind, ReplyFormat, ReplyParser, merged
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL

TOOLS = {"write": {"properties": {"text": {"type": "string"}, "line": {"type": "integer"}}}}
THINKING = ReplyFormat(starts_in_reasoning=True, tools=TOOLS)


def call(name="write", **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def pieces_of(parts, reply_format):
    parser = ReplyParser(reply_format)
    return merged([*(piece for part in parts for piece in parser.feed(part)), *parser.feed("", ended=True)])


def parsed(text, reply_format=THINKING):
    """The reasoning, the content, and each call's name and arguments."""
    pieces = pieces_of([text], reply_format)
    assert pieces == pieces_of(text, reply_format)
    texts = {kind: [piece.text for piece in pieces if piece.kind is kind] for kind in Kind}
    calls = list(zip(texts[Kind.CALL], map(json.loads, texts[Kind.ARGUMENTS]), strict=True))
    return "".join(texts[Kind.REASONING]), "".join(texts[Kind.CONTENT]), calls


CODE = '    if (a &lt; b && c) { "}}\\n\n</parameter>\n  <parameter name="x">\n\n'


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("Hm.\n</think>\n\nYes.\n", ("Hm.", "Yes.\n", [])),
        ("<think>\nHm.</think>a </think> b", ("Hm.", "a </think> b", [])),
        ("Never closed", ("Never closed", "", [])),
        (
            f"</think>Now.\n\n{call(text=CODE, line=' 3')}\n",
            ("", "Now.", [("write", {"text": CODE, "line": 3})]),
        ),
        (f"</think>{call(text='null')}\n{call()}", ("", "", [("write", {"text": "null"}), ("write", {})])),
        (f"</think>{call('unknown', a='[1]', b='x')}", ("", "", [("unknown", {"a": [1], "b": "x"})])),
        (f"I need it.\n\n{call(line=1)}", ("I need it.", "", [("write", {"line": 1})])),
        (f"Maybe {call(line=1)}? No.</think>No.", (f"Maybe {call(line=1)}? No.", "No.", [])),
        ("Maybe <tool_call>\n<function=write>", ("Maybe <tool_call>\n<function=write>", "", [])),
        ("</think><tool_call>{broken</tool_call>", ("", "<tool_call>{broken</tool_call>", [])),
        ('</think><tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>', ("", "", [("f", {"a": 1})])),
        ("</think>" + call(text="a").replace("</parameter>\n", ""), ("", "", [("write", {"text": "a"})])),
        ("</think>" + call(text="a").removesuffix("\n</tool_call>"), ("", "", [("write", {"text": "a"})])),
        (
            "</think><tool_call><function=write><parameter=text>a</parameter></function></tool_call>",
            ("", "", [("write", {"text": "a"})]),
        ),
    ],
)
def test_replies(text, wanted):
    assert parsed(text) == wanted


def test_without_tools_nothing_is_a_call():
    assert parsed(f" {call()}", ReplyFormat(may_open_reasoning=True)) == ("", f" {call()}", [])


def test_a_call_that_is_cut_short_does_not_pass_for_a_whole_one():
    text = "</think>" + call(line=1, text="half of a file").partition(" a file")[0]
    assert pieces_of([text], THINKING)[-1].text == '{"line": 1, "text": "half of'
    forced = ReplyFormat(starts_in_reasoning=True, tools=TOOLS, must_call=True)
    assert parsed(text, forced)[2] == [("write", {"line": 1})]


FRAGMENTS = (
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=write>", "<function=", "</function>"),
    *(
        "<parameter=text>",
        "<parameter=line>",
        "</parameter>",
        "\n",
        "\n",
        " ",
        "<",
        ">",
        "</",
        "7",
        'é"\\',
        "a b",
    ),
    *('{"name": "f"}', call(text="a\n", line=2), "<tool_call>\n<function=write>\n<parameter=text>\n"),
)


def test_the_pieces_do_not_depend_on_how_the_text_is_cut():
    rng = random.Random(0)
    for _ in range(4000):
        text = "".join(rng.choices(FRAGMENTS, k=rng.randint(0, 14)))
        opened, may_open, one_call, must_call = (rng.random() < 0.4 for _ in range(4))
        reply_format = ReplyFormat(opened, may_open, TOOLS if rng.random() < 0.9 else {}, one_call, must_call)
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 12)))
        parts = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        whole = merged(ReplyParser(reply_format).feed(text, ended=True))
        assert pieces_of(parts, reply_format) == pieces_of(text, reply_format) == whole, (text, reply_format)


DEFINITIONS = {"Point": {"type": "object"}, "Name": {"type": "string"}, "Loop": {"$ref": "#/$defs/Loop"}}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"type": "array"}, {"type": "null"}]}, '["red"]', ["red"]),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "[1]", [1]),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": ["string", "number"]}, "7", 7),
        ({"type": ["string", "integer"]}, "true", "true"),
        ({"$ref": "#/$defs/Point"}, "{'x': True}", {"x": True}),
        ({"allOf": [{"$ref": "#/$defs/Name"}]}, "[1]", "[1]"),
        ({"$ref": "#/$defs/Loop"}, "1", 1),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"const": "true"}, "true", "true"),
        ({"type": "boolean"}, "False", False),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "integer"}, "many", "many"),
    ],
)
def test_an_argument_is_typed_by_its_whole_schema(schema, text, value):
    parameters = {"$ref": "#/$defs/Root", "$defs": DEFINITIONS | {"Root": {"properties": {"a": schema}}}}
    typed = json.loads(ArgumentType.of("a", parameters).as_json(text))
    assert (typed, type(typed)) == (value, type(value))


def test_text_is_the_tokenizers_own_up_to_the_first_stop_string():
    rng, vocabulary = random.Random(0), vocabulary_of(EXAMPLE_MODEL)
    for _ in range(500):
        tokens = [
            *vocabulary.encode("Größe 世界 🙂"),
            *rng.choices(range(vocabulary.size), k=rng.randint(1, 30)),
        ]
        whole = vocabulary.tokenizer.decode(tokens)
        start = rng.randrange(len(whole))
        stop = rng.choice([whole[start : start + rng.randint(1, 6)], whole[-3:] + "never"])
        detokenizer, text = Detokenizer(vocabulary, GenerationFields(stop=stop)), ""
        for token in tokens:
            if detokenizer.stop_string is None:
                text += detokenizer.add(token, may_stop=True)
        assert text + detokenizer.finish(may_stop=True) == whole.partition(stop)[0]


@pytest.mark.parametrize("stride", [1, 5])
def test_a_stream_adds_up_to_the_whole_reply_on_every_route(stride):
    reply = f"Hm 🙂.</think>Now.\n{call(text=CODE, line=2)}\n{call(text='END more')}"
    tools, user = {"name": "write", "parameters": TOOLS["write"]}, [{"role": "user", "content": "Hi"}]
    with serving(EXAMPLE_MODEL, Dictated(EXAMPLE_MODEL, reply, stride), "{{ tools | length }}<think>") as url:
        fields = {"messages": user, "tools": [{"type": "function", "function": tools}], "stop": "END m"}
        whole = post(url, "chat/completions", **fields).json()
        chunks = events_of(post(url, "chat/completions", **fields, stream=True))
        message, deltas = whole["choices"][0]["message"], [chunk["choices"][0]["delta"] for chunk in chunks]
        for field in ("reasoning_content", "content"):
            assert "".join(delta.get(field, "") for delta in deltas) == message[field]
        parts = [part for delta in deltas for part in delta.get("tool_calls", ())]
        arguments = ["".join(p["function"]["arguments"] for p in parts if p["index"] == i) for i in (0, 1)]
        assert arguments == [one["function"]["arguments"] for one in message["tool_calls"]]
        assert "END" not in arguments[1] and chunks[-1]["usage"] == whole["usage"]

        fields = {"input": user, "tools": [{"type": "function", **tools}], "stop": "END m"}
        events = events_of(post(url, "responses", **fields, stream=True))
        streamed = "".join(event["delta"] for event in events if "delta" in event)
        assert streamed == message["reasoning_content"] + message["content"] + "".join(arguments)

        fields = {"messages": user, "tools": [{"name": "write", "input_schema": TOOLS["write"]}]}
        events = events_of(post(url, "messages", **fields, stop_sequences=["END m"], stream=True))
        assert "".join(event.get("delta", {}).get("partial_json", "") for event in events) == "".join(
            arguments
        )
