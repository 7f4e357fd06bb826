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

    def __init__(self, folder, fault, thinks):
        super().__init__(folder)
        self.fault, self.thinks = fault, thinks

    def complete(self, body):
        text = f"{THOUGHT}\n</think>\n\n" * self.thinks + (
            WRITTEN_CALL if "get_weather" in body["prompt"] else ANSWER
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


def judged(folder, server):
    with listening(server) as url:
        findings = check_parsers(Client(url, None, 60), Prompter(open_checkpoint(folder)), "Hello?", 16)
    return [f"{finding.severity.value} {finding.code}" for finding in findings]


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
