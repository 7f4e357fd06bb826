"""What an agent does, through the real clients. Every engine's tests import these, and supply `url`.

`url` serves the model of `tests.fixtures.scripted`.
"""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import pydantic
import pytest
from openai.types.responses import Response

from tests.api.odd_requests import odd_request
from tests.api.support import get, openai_client, post
from tests.fixtures.scripted import COLOUR, FIRST_CALL, GREETING, READ_FILE, SECOND_CALL, SUMMARY

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
TASK, QUESTION = "Read a.py", "Which colour?"
TOOLS = [{"type": "function", "function": READ_FILE}]
STRICT_TOOLS = [{"type": "function", "function": READ_FILE | {"strict": True}}]
TURNS = [
    (FIRST_CALL.thought, "", [{"path": "a.py"}]),
    (SECOND_CALL.thought, "One more.", [{"path": "b.py"}]),
    (SUMMARY.thought, SUMMARY.answer, []),
]


class Colour(pydantic.BaseModel):
    colour: Literal["red", "blue"]


def user(text):
    return [{"role": "user", "content": text}]


def chat(url, text="Hello!", **fields):
    response = post(
        url, "chat/completions", **{"messages": user(text), "temperature": 0, "max_tokens": 200} | fields
    )
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


@both_ways
def test_openai_chat(url, stream):
    completions, messages, turns = openai_client(url).chat.completions, user(TASK), []
    fields = {"model": "any", "temperature": 0, "presence_penalty": 1.5, "store": False}

    def ask(**more):
        if not stream:
            return completions.parse(**fields, **more).choices[0]
        with completions.stream(**fields, **more) as events:
            return events.get_final_completion().choices[0]

    for _ in TURNS:
        choice = ask(messages=messages, tools=STRICT_TOOLS, parallel_tool_calls=True)
        message, calls = choice.message, choice.message.tool_calls or []
        assert choice.finish_reason == ("tool_calls" if calls else "stop")
        turns.append(
            (message.reasoning_content, message.content, [json.loads(c.function.arguments) for c in calls])
        )
        messages += [message, *({"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in calls)]
    assert turns == TURNS
    message = ask(messages=user(QUESTION), response_format=Colour).message
    assert (message.reasoning_content, message.parsed) == (COLOUR.thought, Colour(colour="blue"))


@both_ways
@pytest.mark.parametrize("stored", [False, True], ids=["sent back", "stored"])
def test_openai_responses(url, stream, stored):
    responses, items, turns = openai_client(url).responses, user(TASK), []
    fields = {"model": "any", "temperature": 0, "instructions": "Be brief.", "include": [], "store": stored}

    def ask(**more):
        if not stream:
            return responses.parse(**fields, **more)
        with responses.stream(**fields, **more) as events:
            return events.get_final_response()

    earlier = {}
    for _ in TURNS:
        response = ask(input=items, tools=[{"type": "function", **READ_FILE}], **earlier)
        Response.model_validate(response.model_dump(by_alias=True, warnings=False))
        calls = [item for item in response.output if item.type == "function_call"]
        thought = response.output[0].content[0].text
        turns.append((thought, response.output_text, [json.loads(call.arguments) for call in calls]))
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": "ok"} for call in calls
        ]
        items = results if stored else [*items, *response.output, *results]
        earlier = {"previous_response_id": response.id} if stored else {}
    assert turns == TURNS
    assert ask(input=QUESTION, text_format=Colour).output_parsed == Colour(colour="blue")


@both_ways
def test_anthropic(url, stream):
    client = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0, timeout=120).messages
    tools = [{"name": "read_file", "description": "Read a file.", "input_schema": READ_FILE["parameters"]}]
    fields = {"model": "any", "system": "Be brief.", "thinking": {"type": "enabled", "budget_tokens": 1024}}
    messages, turns = user(TASK), []

    def ask(**more):
        more |= {"max_tokens": 2000, "extra_body": {"temperature": 0}}
        if not stream:
            return client.parse(**fields, **more)
        with client.stream(**fields, **more) as events:
            return events.get_final_message()

    for _ in TURNS:
        reply = ask(messages=messages, tools=tools)
        assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == (
            client.count_tokens(**fields, messages=messages, tools=tools).input_tokens
        )
        calls = [block for block in reply.content if block.type == "tool_use"]
        assert reply.stop_reason == ("tool_use" if calls else "end_turn")
        text = "".join(block.text for block in reply.content if block.type == "text")
        turns.append((reply.content[0].thinking, text, [call.input for call in calls]))
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "ok"} for call in calls]
        messages += [{"role": "assistant", "content": reply.content}, *user(results)]
    assert turns == TURNS
    assert ask(messages=user(QUESTION), output_format=Colour).parsed_output == Colour(colour="blue")


@both_ways
def test_langchain(url, stream):
    langchain = pytest.importorskip("langchain_openai")
    model = langchain.ChatOpenAI(
        base_url=f"{url}/v1", api_key="none", model="any", temperature=0, max_retries=0, streaming=stream
    )
    agent, messages, turns = model.bind_tools(TOOLS), user(TASK), []
    for _ in TURNS:
        reply = agent.invoke(messages)
        turns.append((reply.content, [call["args"] for call in reply.tool_calls]))
        messages += [
            reply,
            *({"role": "tool", "tool_call_id": c["id"], "content": "ok"} for c in reply.tool_calls),
        ]
    assert turns == [turn[1:] for turn in TURNS]
    assert model.with_structured_output(Colour).invoke(QUESTION) == Colour(colour="blue")
    assert model.with_structured_output(READ_FILE, method="function_calling").invoke(TASK) == {"path": "a.py"}


@pytest.mark.parametrize("thinks", [False, True])
def test_a_grammar_binds_a_model_that_wants_to_say_something_else(url, thinks):
    schema = {"type": "json_schema", "json_schema": {"name": "c", "schema": Colour.model_json_schema()}}
    message = chat(url, response_format=schema, enable_thinking=thinks)["message"]
    assert message["reasoning_content"] == (GREETING.thought if thinks else None)
    assert Colour.model_validate_json(message["content"])

    pick = {"type": "function", "function": {"name": "pick", "parameters": Colour.model_json_schema()}}
    for tools, choice in (
        ([pick], "required"),
        ([*TOOLS, pick], {"type": "function", "function": {"name": "pick"}}),
    ):
        got = chat(
            url, TASK, tools=tools, tool_choice=choice, enable_thinking=thinks, parallel_tool_calls=False
        )
        (call,) = got["message"]["tool_calls"]
        assert (call["function"]["name"], got["finish_reason"]) == ("pick", "tool_calls")
        assert Colour.model_validate_json(call["function"]["arguments"])

    message = chat(url, TASK, tools=TOOLS, tool_choice="none", enable_thinking=thinks)["message"]
    assert "tool_calls" not in message and "<tool_call>" not in message["content"]


def test_a_thinking_budget_closes_the_reasoning(url):
    message = chat(url, thinking_token_budget=2)["message"]
    assert message["reasoning_content"] == GREETING.thought[:22].strip() != GREETING.thought
    assert message["content"] == GREETING.answer
    assert chat(url, thinking_token_budget=100)["message"]["reasoning_content"] == GREETING.thought


def test_one_call_at_a_time(url):
    def paths(**fields):
        calls = chat(url, "Open both files", tools=TOOLS, **fields)["message"]["tool_calls"]
        return [json.loads(call["function"]["arguments"])["path"] for call in calls]

    assert (paths(), paths(parallel_tool_calls=False)) == (["x", "y"], ["x"])


def test_a_prompt_beyond_the_context_is_refused_with_both_lengths(url):
    context = get(url, "/v1/models").json()["data"][0]["max_model_len"]
    for length in (context, context + 1):
        error = post(url, "completions", prompt=[5] * length).json()["error"]
        assert error["code"] == "context_length_exceeded"
        assert f"{length} tokens" in error["message"] and f"context length is {context}" in error["message"]
    longest = post(url, "completions", prompt=[5] * (context - 2), ignore_eos=True).json()
    assert (longest["usage"]["completion_tokens"], longest["choices"][0]["finish_reason"]) == (2, "length")


def test_odd_requests_harm_no_other(url):
    def good():
        body = {"prompt": "Hi", "max_tokens": 40, "ignore_eos": True, "temperature": 1.5, "seed": 3}
        return post(url, "completions", **body).json()["choices"][0]["text"]

    alone, rng, statuses = good(), random.Random(0), []
    with ThreadPoolExecutor(1) as beside:
        for _ in range(4):
            running = beside.submit(good)
            for _ in range(30):
                route, body = odd_request(rng)
                response = post(url, route, **body)
                statuses.append(response.status_code)
                assert response.status_code in (200, 400), (route, body, response.text)
                assert response.status_code == 200 or ": " in response.json()["error"]["message"]
            assert running.result() == alone
    assert min(statuses.count(200), statuses.count(400)) > 20
    assert get(url, "/health").status_code == get(url, "/health_generate").status_code == 200


def test_metrics(url):
    from prometheus_client.parser import text_string_to_metric_families

    def figures():
        families = text_string_to_metric_families(get(url, "/prometheus/metrics").text)
        return {
            sample.name.removeprefix("trtllm_qwen35_"): sample.value for f in families for sample in f.samples
        }

    before = figures()
    usage = post(url, "chat/completions", messages=user("Hello!"), temperature=0).json()["usage"]
    after = figures()
    grown = {name: after[name] - value for name, value in before.items()}
    assert (
        grown["prompt_tokens_total"],
        grown["output_tokens_total"],
        grown["time_to_first_token_seconds_count"],
    ) == (
        usage["prompt_tokens"],
        usage["completion_tokens"],
        1,
    )
    assert (after["requests_running"], after["requests_waiting"]) == (0, 0)
