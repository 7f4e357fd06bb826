"""Each request field has its effect or is refused by name, on the embedded engine."""

import contextlib
import json

import httpx
import openai
import pytest
import torch

from tests.api.support import Dictated, events_of, get, openai_client, post, serving
from tests.api.test_reply_parser import call
from tests.fixtures import edited, expected, made
from trtllm_qwen35 import load_model
from trtllm_qwen35.api.protocols.responses_request import Item, add_item
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL

CASE = json.loads((EXAMPLE_MODEL / "answers.json").read_text())[0]
ASKED = [{"role": "user", "content": CASE["prompt"]}]
RANDOM = "dense-vlm-bf16"


@contextlib.contextmanager
def client_of(*args, **kwargs):
    with serving(*args, **kwargs) as url:
        yield openai_client(url)


@pytest.fixture(scope="module")
def example():
    with client_of(EXAMPLE_MODEL) as client:
        yield client


@pytest.fixture(scope="module")
def random():
    with client_of(made(RANDOM)) as client:
        yield client


def chat(client, messages=ASKED, **fields):
    return client.chat.completions.create(model="any", messages=messages, **{"temperature": 0, **fields})


def complete(client, prompt, **fields):
    extra = {"temperature": 0, "max_tokens": 8, "return_token_ids": True, **fields}
    return client.completions.create(model="any", prompt=prompt, extra_body=extra)


def test_qwens_recommended_settings(example):
    extra = {"top_k": 20, "min_p": 0.0, "repetition_penalty": 1.0}
    reply = chat(example, temperature=0.7, top_p=0.8, presence_penalty=1.5, seed=0, stop=[], extra_body=extra)
    assert reply.choices[0].message.content == CASE["answer"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_is_left_out(example, stream):
    reply = chat(example, stop=["no such text", "l of F"], stream=stream)
    text = "".join(c.choices[0].delta.content for c in reply) if stream else reply.choices[0].message.content
    assert text == CASE["answer"].partition("l of F")[0] != CASE["answer"]


def test_several_choices_and_their_usage_in_a_stream(example):
    *chunks, last = chat(example, n=2, stream=True, stream_options={"include_usage": True})
    for index in (0, 1):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(choice.delta.content for choice in own) == CASE["answer"]
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", "stop")
    assert (last.choices, last.usage.completion_tokens) == ([], len(chunks))


def test_logprobs_are_the_oracles(random):
    (ids,), (logits,) = expected(made(RANDOM))
    for length in (1, 30):
        (choice,) = complete(random, ids[:length].tolist(), logprobs=3, logit_bias={"7": 100}).choices
        wanted = logits[length - 1].log_softmax(-1)
        assert choice.logprobs.token_logprobs[0] == pytest.approx(wanted[7].item(), abs=1e-4)
        assert max(choice.logprobs.top_logprobs[0].values()) == pytest.approx(wanted.max().item(), abs=1e-4)


def test_chat_logprobs(example):
    *tokens, _stop = chat(example, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == CASE["answer"]
    assert all(
        token.logprob == token.top_logprobs[0].logprob > token.top_logprobs[1].logprob for token in tokens
    )


def test_greedy_with_a_repetition_penalty_is_transformers_own(random):
    prompt, model = list(range(5, 200)), load_model(made(RANDOM), dtype=torch.float32)
    wanted = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=8, repetition_penalty=3.0)
    penalized = complete(random, prompt, repetition_penalty=3).choices[0].token_ids
    assert penalized == wanted[0, len(prompt) :].tolist() != complete(random, prompt).choices[0].token_ids


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-30}])
def test_each_filter_narrows_sampling(random, narrow):
    def tokens(**fields):
        return complete(random, "Hi", **{"temperature": 5, "seed": 1, **fields}).choices[0].token_ids

    assert tokens(**narrow) == tokens(temperature=0) != tokens() == tokens() != tokens(seed=2)


def test_bias_and_penalties(random):
    def tokens(**fields):
        return (
            complete(random, "Hi", logit_bias={"7": 100, "9": 100}, max_tokens=40, **fields)
            .choices[0]
            .token_ids
        )

    assert set(tokens()) <= {7, 9}
    assert abs(tokens(frequency_penalty=2).count(7) - 20) <= 3
    assert tokens(frequency_penalty=-2).count(7) not in range(8, 33)


def test_the_end_can_be_put_off(example):
    length = chat(example).usage.completion_tokens
    assert (
        chat(example, max_tokens=length + 5, extra_body={"ignore_eos": True}).usage.completion_tokens
        == length + 5
    )
    assert (
        chat(example, max_tokens=length + 5, extra_body={"min_tokens": length}).usage.completion_tokens
        > length
    )


def test_a_batch_of_prompts(random):
    together = complete(random, ["Hi", "Good day"], n=2).choices
    alone = [complete(random, prompt).choices[0].text for prompt in ("Hi", "Hi", "Good day", "Good day")]
    assert [choice.text for choice in together] == alone
    assert (
        "".join(
            chunk.choices[0].text
            for chunk in random.completions.create(
                model="any", prompt="Hi", max_tokens=8, temperature=0, stream=True
            )
        )
        == alone[0]
    )


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json", "schema": {"items": {"multipleOf": 3}}}}, "response_format"),
        ({"response_format": {"type": "regex", "regex": "("}}, "response_format"),
        ({"best_of": 2}, "best_of"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"documents": [{"text": "The template would drop this."}]}, "documents"),
        ({"reasoning_effort": "huge"}, "reasoning_effort"),
        ({"chat_template": "{% for %}"}, "chat_template"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]}, "tools"),
        ({"top_a": 0.1}, "top_a"),
        ({"n": 0}, "n"),
        ({"temperature": -1}, "temperature"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"stop": [""]}, "stop"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": ["Hi"]}, "messages.0"),
        ({"messages": [{"content": "Hi"}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages"),
        ({"messages": [{"role": "user", "content": "word " * 800_000}]}, "messages"),
        (
            {
                "messages": [
                    {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "["}}]}
                ]
            },
            "messages",
        ),
    ],
)
def test_what_cannot_be_honoured_is_named(example, fields, named):
    with pytest.raises(openai.BadRequestError) as refused:
        chat(example, extra_body=fields)
    assert refused.value.param.startswith(named) and named in refused.value.message


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b"{",
        b"\xff",
        b'{"prompt": "\\ud800"}',
        b'{"prompt": []}',
        b'{"prompt": [999999]}',
        b'{"prompt": "Hi", "top_p": NaN}',
    ],
)
def test_bad_bodies(example, body):
    assert httpx.post(f"{example.base_url}completions", content=body, trust_env=False).status_code == 400


TEMPLATE = (
    "{% if reasoning_effort == 'huge' %}{{ raise_exception('Unknown effort') }}{% endif %}"
    "{% for tool in tools or () %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role }}:{{ m.reasoning_content }}/{{ m.content }}"
    "{% for call in m.tool_calls or () %}/{{ call.function.arguments.city }}{% endfor %};"
    "{% endfor %}<think>\n"
)
PROPERTIES = {"city": {"type": "string"}, "zip": {"type": "string"}, "days": {"type": "integer"}}
FUNCTION = {"name": "weather", "parameters": {"type": "object", "properties": PROPERTIES}}
ARGUMENTS = {"city": "Tromsø", "zip": "9008", "days": 2}
XML = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in ARGUMENTS.items())
CALLS = {
    "xml": f"<function=weather>\n{XML}</function>",
    "json": json.dumps({"name": "weather", "arguments": ARGUMENTS}),
}


def reply_with(call):
    return f"I need a tool.\n</think>\n\nOne moment.\n\n<tool_call>\n{call}\n</tool_call>"


@pytest.mark.parametrize("syntax", CALLS)
def test_reasoning_and_tool_calls_go_both_ways(syntax):
    model, tools = (
        Dictated(EXAMPLE_MODEL, reply_with(CALLS[syntax])),
        [{"type": "function", "function": FUNCTION}],
    )
    with client_of(EXAMPLE_MODEL, model, TEMPLATE) as client:
        (choice,) = chat(client, tools=tools).choices
        message, (call,) = choice.message, choice.message.tool_calls
        assert (message.reasoning_content, message.content) == ("I need a tool.", "One moment.")
        assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", ARGUMENTS)

        deltas = [chunk.choices[0].delta for chunk in chat(client, tools=tools, stream=True)]
        assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "I need a tool."
        assert "".join(delta.content for delta in deltas) == "One moment."
        parts = [part.function.arguments for delta in deltas for part in delta.tool_calls or ()]
        assert "".join(parts) == call.function.arguments

        history = [*ASKED, message, {"role": "tool", "tool_call_id": call.id, "content": "Snow"}]
        chat(client, history, tools=tools)
        assert (
            model.prompt.startswith("[weather]user:")
            and "assistant:I need a tool./One moment./Tromsø;tool:/Snow;" in model.prompt
        )


def test_a_call_that_cannot_be_read_stays_in_the_content():
    with client_of(EXAMPLE_MODEL, Dictated(EXAMPLE_MODEL, reply_with("{broken")), TEMPLATE) as client:
        (choice,) = chat(client, tools=[{"type": "function", "function": FUNCTION}]).choices
    assert "{broken" in choice.message.content and choice.finish_reason == "stop"


def test_a_conversation_that_the_template_rejects_is_the_clients_fault():
    with (
        client_of(EXAMPLE_MODEL, Dictated(EXAMPLE_MODEL, ""), TEMPLATE) as client,
        pytest.raises(openai.BadRequestError) as refused,
    ):
        chat(client, reasoning_effort="huge")
    message = refused.value.message
    assert (
        "Unknown effort" in message
        and str(EXAMPLE_MODEL) not in message
        and "chat_template.jinja" not in message
    )


def test_responses(example):
    assert (
        example.responses.create(model="any", input=CASE["prompt"], temperature=0).output_text
        == CASE["answer"]
    )
    assert example.responses.create(model="any", input=ASKED, max_output_tokens=1).status == "incomplete"


def test_streamed_responses_with_a_tool():
    model, tools = Dictated(EXAMPLE_MODEL, reply_with(CALLS["xml"])), [{"type": "function", **FUNCTION}]
    with client_of(EXAMPLE_MODEL, model, TEMPLATE) as client:
        with client.responses.stream(model="any", input=ASKED, tools=tools) as stream:
            text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
            reasoning, _, call = output = stream.get_final_response().output
        assert (reasoning.content[0].text, text, json.loads(call.arguments)) == (
            "I need a tool.",
            "One moment.",
            ARGUMENTS,
        )
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Snow"}
        client.responses.create(model="any", input=[*ASKED, *output, result], tools=tools)
    assert (
        model.prompt.startswith("[weather]")
        and "assistant:I need a tool./One moment./Tromsø;tool:/Snow;" in model.prompt
    )


def test_nan_logits_are_named_as_the_servers_fault():
    model = load_model(EXAMPLE_MODEL, dtype=torch.float32)
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * torch.nan)
    with serving(EXAMPLE_MODEL, model=model) as url:
        for stream in (False, True):
            reply = post(url, "chat/completions", messages=ASKED, stream=stream)
            assert reply.status_code == 500 and "logits-not-finite" in reply.text


@pytest.mark.parametrize(
    "saved", [{"temperature": 0.0}, {"do_sample": False, "temperature": 5}, {"top_k": 1}]
)
def test_unset_fields_come_from_the_generation_config(random, tmp_path, saved):
    folder = edited(made(RANDOM), tmp_path)
    (folder / "generation_config.json").write_text(json.dumps(saved | {"repetition_penalty": 2}))
    greedy = complete(random, "a a a", repetition_penalty=2).choices[0].token_ids
    with client_of(folder) as client:
        assert complete(client, "a a a", temperature=None).choices[0].token_ids == greedy
        assert complete(client, "a a a", temperature=5, top_k=-1).choices[0].token_ids != greedy


@pytest.fixture(scope="module")
def dictated():
    engine = Dictated(EXAMPLE_MODEL, "Hm.</think>Yes, quite.")
    with serving(EXAMPLE_MODEL, engine, TEMPLATE) as url:
        yield url, engine


def test_fields_that_change_nothing_are_accepted(dictated):
    url, _ = dictated
    common = {
        "store": False,
        "metadata": {"a": "b"},
        "prompt_cache_key": "k",
        "service_tier": "auto",
        "top_k": -1,
    }
    codex = {
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "medium", "summary": "auto"},
        "text": {"verbosity": "low"},
        "truncation": "disabled",
        "background": False,
        "top_logprobs": 0,
    }
    claude_code = {
        "system": [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}],
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    for route, fields in (
        ("chat/completions", {"messages": ASKED, "modalities": ["text"], "verbosity": "low", "best_of": 1}),
        ("responses", {"input": "Hi"} | codex),
        ("messages", {"messages": ASKED} | claude_code),
    ):
        response = post(url, route, **common | fields)
        assert response.status_code == 200 and "Yes, quite." in response.text


def test_leading_system_messages_are_joined_and_a_late_developers_is_a_users(dictated):
    url, engine = dictated
    turns = [("system", "A"), ("developer", "B"), ("user", "C"), ("developer", "D")]
    post(url, "responses", instructions="I", input=[{"role": role, "content": text} for role, text in turns])
    assert engine.prompt == "system:/I\n\nA\n\nB;user:/C;user:/D;<think>"


def test_the_hosts_own_fields(dictated):
    url, engine = dictated

    def completed(**fields):
        return post(url, "completions", **{"prompt": "One two three"} | fields).json()["choices"][0]

    assert completed(echo=True)["text"] == "One two three" + engine.reply
    whole = engine.generation.prompt.token_ids
    completed(truncate_prompt_tokens=2, cache_salt="mine")
    assert (engine.generation.prompt.token_ids, engine.generation.cache_salt) == (whole[-2:], "mine")
    stopped = completed(stop="Yes", include_stop_str_in_output=True)
    assert (stopped["text"], stopped["stop_reason"]) == ("Hm.</think>Yes", "Yes")
    first, second, *_ = completed(detokenize=False)["token_ids"]
    assert completed(stop_token_ids=[second])["text"] == engine.vocabulary.decode([first])
    assert completed(ignore_eos=True)["text"] == engine.reply
    assert completed(ignore_eos=True, skip_special_tokens=False)["text"] == engine.reply + "<|endoftext|>"
    post(url, "chat/completions", messages=ASKED, prompt_token_ids=whole)
    assert engine.generation.prompt.token_ids == whole
    post(url, "chat/completions", messages=ASKED, chat_template="<{{ messages[0].role }}>")
    assert engine.prompt == "<user>"


def test_an_assistants_last_message_is_continued(dictated):
    url, engine = dictated
    reply = post(url, "messages", messages=[*ASKED, {"role": "assistant", "content": "It is "}]).json()
    assert engine.prompt.endswith(";assistant:/It is ") and reply["content"][0]["text"] == engine.reply


def test_a_low_effort_is_a_budget_where_the_template_has_no_levels(dictated):
    url, engine = dictated
    budgets = []
    for effort in ("minimal", "low", "high"):
        post(
            url,
            "chat/completions",
            messages=ASKED,
            reasoning_effort=effort,
            max_tokens=640,
            chat_template="{{ 1 }}<think>",
        )
        budgets.append(engine.generation.sampling.thinking_budget)
    assert budgets == [20, 40, None]


def test_a_response_that_is_cut_short_says_so(dictated):
    events = events_of(post(dictated[0], "responses", input="Hi", max_output_tokens=12, stream=True))
    response = events[-1]["response"]
    assert (response["status"], response["output"][-1]["status"]) == ("incomplete", "incomplete")
    assert [event["sequence_number"] for event in events] == list(range(len(events)))


def test_stored_responses(dictated):
    url, _ = dictated
    kept, unkept = (post(url, "responses", input="Hi", store=store).json() for store in (True, False))
    assert get(url, f"/v1/responses/{kept['id']}").json() == kept
    assert httpx.delete(f"{url}/v1/responses/{kept['id']}", trust_env=False).json()["deleted"]
    for response in (kept, unkept):
        assert get(url, f"/v1/responses/{response['id']}").status_code == 404
        error = post(url, "responses", input="Hi", previous_response_id=response["id"]).json()["error"]
        assert error["param"] == "previous_response_id"


def test_anthropics_errors_have_its_format(dictated):
    body = post(dictated[0], "messages", messages=ASKED, top_p=2).json()
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert body["error"]["message"].startswith("top_p")


def test_models(example):
    assert example.models.retrieve("served") == example.models.list().data[0]
    with pytest.raises(openai.NotFoundError):
        example.models.retrieve("other")


def test_codexs_namespaces_go_both_ways(dictated):
    url, model = dictated
    model.reply = "</think>" + call("goals.create", x="1")
    function = {
        "type": "function",
        "name": "create",
        "parameters": {"properties": {"x": {"type": "integer"}}},
    }
    tools = [
        {"type": "namespace", "name": "goals", "description": "Goals.", "tools": [function]},
        {"type": "web_search", "external_web_access": False},
    ]
    item = post(url, "responses", input="Hi", tools=tools).json()["output"][-1]
    assert (item["namespace"], item["name"], item["arguments"]) == ("goals", "create", '{"x": 1}')
    turns = [{"role": "user", "content": "Hi"}, item]
    assert post(url, "responses", input=turns, tools=tools).status_code == 200
    messages = []
    add_item(messages, Item.model_validate(item))
    assert messages[0].calls[0].name == "goals.create" and "goals.create" in model.prompt
    assert post(url, "responses", input="Hi", tools=[{"type": "web_search"}]).status_code == 400


@pytest.mark.parametrize(
    ("ending", "reason", "arguments"),
    [("\n</parameter>", "tool_calls", '{"x": "abc"}'), ("", "stop", '{"x": "abc')],
)
def test_a_call_that_the_model_left_unfinished(dictated, ending, reason, arguments):
    url, model = dictated
    model.reply = f"</think><tool_call>\n<function=f>\n<parameter=x>\nabc{ending}"
    function = {"name": "f", "parameters": {"properties": {"x": {"type": "string"}}}}
    body = {
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [{"type": "function", "function": function}],
    }
    (choice,) = post(url, "chat/completions", **body).json()["choices"]
    assert choice["finish_reason"] == reason
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == arguments
    body["messages"] += [choice["message"], {"role": "user", "content": "Go on"}]
    assert post(url, "chat/completions", **body).status_code == 200


def test_half_a_surrogate_pair_in_a_call_is_no_server_error(dictated):
    url, model = dictated
    model.reply = '</think><tool_call>{"name": "f", "arguments": {"x": "\\ud83d"}}</tool_call>'
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 200}
    assert post(url, "messages", **body, tools=[{"name": "f", "defer_loading": True}]).status_code == 200


def test_the_whole_context_of_yarn_is_served(tmp_path):
    def stretch(config):
        config["text_config"]["max_position_embeddings"] = 64
        config["text_config"]["rope_parameters"] |= {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 64,
        }

    with serving(edited(made("dense-vlm-bf16"), tmp_path, stretch)) as url:
        assert post(url, "completions", prompt=[5] * 200, max_tokens=1).status_code == 200
        (model,) = get(url, "/v1/models").json()["data"]
    assert model["max_model_len"] == 256 and model["rounding"]["activation_bits"] == 16
