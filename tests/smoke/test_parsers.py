"""A scripted model that reasons and calls a tool, behind right and wrong parsers."""

import json

import pytest

from tests.fixtures import SHARED, edited
from tests.smoke.fake_server import Fake, listening
from trtllm_qwen35 import open_checkpoint
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL
from trtllm_qwen35.commands.smoke.client import Client
from trtllm_qwen35.commands.smoke.parsers import check_parsers
from trtllm_qwen35.commands.smoke.prompts import Prompter

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n"
)
THOUGHT, ANSWER = "Let me think\u2028about it.", "It is mild."
WRITTEN_CALL = (
    "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
)
CALL = {"id": "c1", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}


class Scripted(Fake):
    """`fault(message, body)` changes what the right parsers give."""

    written = WRITTEN_CALL

    def __init__(self, folder, fault, thinks):
        super().__init__(folder)
        self.fault, self.thinks = fault, thinks

    def complete(self, body):
        text = f"{THOUGHT}\n</think>\n\n" * self.thinks + (
            self.written if "get_weather" in body["prompt"] else ANSWER
        )
        return 200, {"choices": [{"text": text, "finish_reason": "stop"}]}

    def message(self, body):
        calls = "tools" in body and body["messages"][-1]["role"] == "user"
        message = {"content": None, "tool_calls": [CALL]} if calls else {"content": ANSWER}
        message = self.fault(message | {"reasoning_content": THOUGHT * self.thinks}, body)
        return message, message.pop("finish", "tool_calls" if message.get("tool_calls") else "stop")


def with_template(dest, template):
    (edited(EXAMPLE_MODEL, dest) / "chat_template.jinja").write_text(template)
    return dest


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return with_template(tmp_path_factory.mktemp("thinking"), TEMPLATE)


def findings_of(folder, server, model=None):
    with listening(server) as url:
        return check_parsers(Client(url, model, 60), Prompter(open_checkpoint(folder)), "Hello?", 16)


def judged(folder, server):
    return [f"{finding.severity.value} {finding.code}" for finding in findings_of(folder, server)]


def right(message, _):
    return message


def test_streamed_multi_turn_call_with_reasoning(folder):
    server = Scripted(folder, right, thinks=True)
    assert judged(folder, server) == []
    _, last = server.requests[-1]
    _, assistant, result = last["messages"]
    assert last["stream"] and assistant["tool_calls"] == [CALL] and result["tool_call_id"] == CALL["id"]


def newer_field_name(message, _):
    return message | {"reasoning": message["reasoning_content"], "reasoning_content": None}


def no_reasoning_parser(message, _):
    return message | {
        "content": f"{THOUGHT}\n</think>\n\n{message['content'] or ''}",
        "reasoning_content": None,
    }


def tags_stripped(message, _):
    return message | {"content": f"{THOUGHT}\n{message['content'] or ''}", "reasoning_content": None}


def leak_after_the_result(message, body):
    return no_reasoning_parser(message, body) if len(body["messages"]) > 1 else message


def no_tool_parser(message, _):
    return message | {"content": WRITTEN_CALL, "tool_calls": []} if "tool_calls" in message else message


def json_tool_parser(message, _):
    return message | {"tool_calls": []}


def lost_in_streams(message, body):
    return json_tool_parser(message, body) if body["stream"] else message


def cut_arguments(message, _):
    call = CALL | {"function": {"name": "get_weather", "arguments": '{"city": "Os'}}
    return message | {"tool_calls": [call]} if "tool_calls" in message else message


def content_lost(message, _):
    return message | {"content": None}


def answers_without_the_tool(message, _):
    return message | {"content": ANSWER, "tool_calls": []}


def still_thinking(message, _):
    return {"reasoning_content": THOUGHT, "finish": "length"}


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        (newer_field_name, []),
        (no_reasoning_parser, ["error reasoning-in-content"]),
        (tags_stripped, ["error reasoning-in-content"]),
        (leak_after_the_result, ["error reasoning-in-content"]),
        (no_tool_parser, ["error tool-call-lost"]),
        (json_tool_parser, ["error tool-call-lost"]),
        (lost_in_streams, ["error tool-call-lost"]),
        (cut_arguments, ["error tool-call-malformed"]),
        (content_lost, ["error reply-empty"]),
        (answers_without_the_tool, ["warning parsers-unverified"]),
        (still_thinking, ["warning parsers-unverified"]),
    ],
)
def test_parser_faults(folder, fault, verdict):
    assert judged(folder, Scripted(folder, fault, thinks=True)) == verdict


def text_unless_streamed(message, body):
    return message if body["stream"] else no_tool_parser(message, body)


def call_in_reasoning(message, _):
    return {"reasoning_content": WRITTEN_CALL} if "tool_calls" in message else message


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        (no_tool_parser, "--tool_parser qwen3_coder"),
        (json_tool_parser, "a tool parser is running"),
        (cut_arguments, "a tool parser is running"),
        (lost_in_streams, "except when the reply is streamed"),
        (text_unless_streamed, "except when the reply is not streamed"),
        (call_in_reasoning, "the reasoning parser"),
    ],
)
def test_the_flag_is_advised_only_where_no_parser_shows(folder, fault, advice):
    (finding,) = findings_of(folder, Scripted(folder, fault, thinks=True))
    assert advice in finding.fix and ("--tool_parser" in finding.fix) == (fault is no_tool_parser)


@pytest.mark.parametrize(
    "written",
    [WRITTEN_CALL.replace("get_weather", "read_file"), '<tool_call>\n{"name": "read_file"}\n</tool_call>'],
    ids=["xml", "json"],
)
@pytest.mark.parametrize("as_text", [False, True])
def test_a_lost_call_to_another_tool_is_not_blamed_on_a_flag(folder, written, as_text):
    def drop(message, _):
        return {"content": written * as_text} if "tool_calls" in message else message

    server = Scripted(folder, drop, thinks=True)
    server.written = written
    (finding,) = findings_of(folder, server)
    assert finding.code == "tool-call-lost" and "'read_file'" in finding.message
    assert "qwen3_coder" not in finding.fix


def test_a_delivered_call_to_another_tool_is_not_malformed(folder):
    call = CALL | {"function": {"name": "read_file", "arguments": "{}"}}
    server = Scripted(
        folder, lambda m, _: m | {"tool_calls": [call]} if "tool_calls" in m else m, thinks=True
    )
    server.written = WRITTEN_CALL.replace("get_weather", "read_file")
    assert judged(folder, server) == ["warning parsers-unverified"]


@pytest.mark.parametrize("model", [None, "named"])
@pytest.mark.parametrize("fault", [no_tool_parser, no_reasoning_parser, cut_arguments])
def test_our_own_servers_are_never_told_to_set_a_parser(folder, fault, model):
    server = Scripted(folder, fault, thinks=True)
    server.owner = "trtllm-qwen35"
    (finding,) = findings_of(folder, server, model)
    assert "chooses its own parsers" in finding.fix


@pytest.mark.parametrize("owner", ["trtllm-qwen35", "vllm"])
def test_refused_tools_get_the_flag_only_on_other_servers(folder, owner):
    server = Scripted(folder, right, thinks=True)
    server.owner = owner
    (finding,) = findings_of(
        folder, lambda h, body: (400, "no") if "tools" in (body or {}) else server(h, body)
    )
    assert ("--tool_parser" in finding.fix) == (owner == "vllm")


def test_a_server_without_a_list_of_models_is_not_ours(folder):
    server = Scripted(folder, no_tool_parser, thinks=True)
    (finding,) = findings_of(folder, lambda h, body: server(h, body) if body else (404, ""), "named")
    assert "--tool_parser" in finding.fix


def test_a_lost_call_is_reported_though_tools_cannot_be_streamed(folder):
    server = Scripted(folder, no_tool_parser, thinks=True)

    def answer(handler, body):
        return (400, "no") if body and "tools" in body and body["stream"] else server(handler, body)

    assert judged(folder, answer) == ["error tool-call-lost", "warning parsers-unverified"]


@pytest.mark.parametrize(
    ("refused", "verdict"),
    [('"role": "tool"', "error tool-result-refused"), ('"tools"', "warning parsers-unverified")],
)
def test_refusals(folder, refused, verdict):
    server = Scripted(folder, right, thinks=True)
    assert judged(
        folder, lambda h, body: (400, "no") if refused in json.dumps(body) else server(h, body)
    ) == [verdict]


@pytest.mark.parametrize(
    ("name", "thinks"), [("qwen3_5_think", True), ("qwen3_5_nothink", False), ("qwen3_6", True)]
)
def test_released_templates(tmp_path, name, thinks):
    file = SHARED / "published" / "chat-templates" / f"{name}.jinja"
    if not file.is_file():
        pytest.skip("../shared/published is absent")
    folder = with_template(tmp_path, file.read_text())

    def assumes_an_open_block(message, _):
        return message if thinks else {"reasoning_content": message["content"] or WRITTEN_CALL}

    assert judged(folder, Scripted(folder, right, thinks)) == []
    wrong = [] if thinks else ["error answer-in-reasoning", "error tool-call-lost"]
    assert judged(folder, Scripted(folder, assumes_an_open_block, thinks)) == wrong
