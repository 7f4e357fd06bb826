"""What the host's server makes of a chat request and its reply. Each test dictates the model's reply."""

import functools
import json
from unittest import mock

import httpx
import pytest
import tokenizers

from tests.fixtures import edited
from tests.host import releases
from tests.host.scenarios import listening, serving

TEMPLATE = """\
{% if tools %}Call one as <tool_call><function=name></function></tool_call>{% endif %}\
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
<think>
{% if enable_thinking is false %}
</think>

{% endif %}"""
HELLO = [{"role": "user", "content": "Hi"}]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
PROPERTIES = {"text": {"type": "string"}, "note": {"type": "string"}, "line": {"type": "integer"}}
WRITE = {"name": "write", "description": "", "parameters": {"type": "object", "properties": PROPERTIES}}
CODE = "    if (a &lt; b && c) { }}"
CALL = f"""<tool_call>
<function=write>
<parameter=text>
{CODE}
</parameter>
<parameter=note>
null
</parameter>
<parameter=line>
 3
</parameter>
</function>
</tool_call>"""


def _force(remaining, last, request_id, logits, token_ids, stream, client_id):
    logits.fill_(-100)[..., next(remaining, last)] = 0


def _dictation(tokens):
    """1.2.0rc1 pickles it."""
    return functools.partial(_force, iter(tokens), tokens[-1])


def _whole(response):
    message = response.json()["choices"][0]["message"]
    calls = "".join(call["function"]["arguments"] for call in message["tool_calls"])
    return message["reasoning_content"] or "", message["content"] or "", calls


def _streamed(response):
    events = [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]
    deltas = [choice["delta"] for event in events for choice in event["choices"]]
    calls = [call["function"] for delta in deltas for call in delta.get("tool_calls") or ()]
    return (
        "".join(delta.get("reasoning_content") or "" for delta in deltas),
        "".join(delta.get("content") or "" for delta in deltas),
        "".join(call.get("arguments") or "" for call in calls),
    )


def _exchanges(folder, cases):
    """For each case: the prompt, the grammar asked for, and the reply's fields, whole and streamed."""
    options = {"max_seq_len": 512, "max_num_tokens": 512, "reasoning_parser": "deepseek-r1"}
    results = {}
    with serving(folder, **options) as llm, listening(llm, "qwen3_coder") as url:
        generate = llm._executor.generate_async

        def dictate(prompt_ids, *, sampling_params, **more):
            guide, sampling_params.guided_decoding = sampling_params.guided_decoding, None
            result["grammar"] = guide and guide.structural_tag and json.loads(guide.structural_tag)["format"]
            result["prompt"] = llm.tokenizer.decode(prompt_ids)
            tokens = [*llm.tokenizer.encode(reply, add_special_tokens=False), sampling_params.end_id]
            sampling_params.logits_processor = _dictation(tokens)
            return generate(prompt_ids, sampling_params=sampling_params, **more)

        with mock.patch.object(llm._executor, "generate_async", dictate):
            for name, (request, reply) in cases.items():  # noqa: B007  `dictate` reads it
                result = results[name] = {"replies": []}
                for stream, read in ((False, _whole), (True, _streamed)):
                    body = {"model": "any", "messages": HELLO, "max_tokens": 300, "stream": stream} | request
                    response = httpx.post(
                        f"{url}/v1/chat/completions", json=body, timeout=60, trust_env=False
                    )
                    assert response.status_code == 200, response.text
                    result["replies"].append(tuple(field.strip() for field in read(response)))
    return results


@pytest.fixture(scope="module")
def exchanges(host, tree, folder, tmp_path_factory):
    folder = edited(folder, tmp_path_factory.mktemp("thinking"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    # As in the released tokenizers. The host's parsers miss a tag that a stream splits.
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    earlier = {"role": "assistant", "content": "Yes", "reasoning_content": "I wonder"}
    as_json = {"response_format": {"type": "json_object"}}
    cases = {
        "thinking": ({}, "Hm</think>Yes"),
        "not thinking": (NO_THINKING, "Yes"),
        "history": ({"messages": [*HELLO, earlier, *HELLO]}, "Hm</think>No"),
        "json": (as_json, "Hm</think>{}" if releases.reasons_before_a_grammar(tree) else "{}"),
        "json, not thinking": (as_json | NO_THINKING, "{}"),
    }
    if releases.parses_tool_calls(tree):
        cases["call"] = ({"tools": [{"type": "function", "function": WRITE}]} | NO_THINKING, CALL)
    return host.call(_exchanges, folder, cases)


def test_one_parser_follows_each_requests_thinking(exchanges):
    assert exchanges["thinking"]["replies"] == [("Hm", "Yes", "")] * 2
    assert exchanges["not thinking"]["replies"] == [("", "Yes", "")] * 2


def test_earlier_reasoning_reaches_the_template(exchanges):
    assert "<think>I wonder</think>Yes" in exchanges["history"]["prompt"]


def test_json_arrives_as_content(exchanges):
    for name in ("json", "json, not thinking"):
        assert [content for _, content, _ in exchanges[name]["replies"]] == ["{}"] * 2


def test_a_grammar_asks_for_no_second_think_block(tree, exchanges):
    if not releases.reasons_before_a_grammar(tree):
        pytest.skip("this release's grammar has no think block")
    thinking, answer = exchanges["json"]["grammar"]["elements"]
    assert (thinking["begin"], thinking["end"]) == ("", "</think>")
    assert exchanges["json, not thinking"]["grammar"] == answer


def test_a_tool_gets_its_arguments_as_they_were_written(exchanges):
    if "call" not in exchanges:
        pytest.skip("this release parses no tool calls")
    for _, content, arguments in exchanges["call"]["replies"]:
        assert not content and json.loads(arguments) == {"text": CODE, "note": "null", "line": 3}
