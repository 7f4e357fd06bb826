"""The embedded server's API, through OpenAI's own client."""

import contextlib
import json
import socket
import threading
import types

import httpx
import openai
import pytest
import torch
import transformers
import uvicorn

from tests.fixtures import expected, made
from trtllm_qwen35 import load_model, open_checkpoint
from trtllm_qwen35.backends.transformers.api.app import make_app
from trtllm_qwen35.backends.transformers.api.engine import Engine
from trtllm_qwen35.backends.transformers.tokenizer import open_tokenizer
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL

CASE = json.loads((EXAMPLE_MODEL / "answers.json").read_text())[0]
ASKED = [{"role": "user", "content": CASE["prompt"]}]
RANDOM = "dense-vlm-bf16"


@contextlib.contextmanager
def client_of(folder, model=None, template=None):
    tokenizer = open_tokenizer(folder)
    tokenizer.chat_template = template or tokenizer.chat_template
    model = model or load_model(folder, dtype=torch.float32)
    app = make_app(Engine("served", open_checkpoint(folder), model, tokenizer, "images are off"))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield openai.OpenAI(
                base_url=f"http://127.0.0.1:{listener.getsockname()[1]}/v1", api_key="none", max_retries=0
            )
        finally:
            server.should_exit = True
            thread.join()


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
        ({"response_format": {"type": "json_object"}}, "response_format"),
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


class Scripted:
    """A model that writes `reply`, and remembers its prompt."""

    device = "cpu"

    def __init__(self, reply):
        self._tokenizer = open_tokenizer(EXAMPLE_MODEL)
        self._tokens = [
            *self._tokenizer.encode(reply, add_special_tokens=False),
            self._tokenizer.eos_token_id,
        ]

    def __call__(self, input_ids, past_key_values, **_):
        if past_key_values is None:
            self.prompt, past_key_values = self._tokenizer.decode(input_ids[0]), iter(self._tokens)
        logits = torch.zeros(1, 1, open_checkpoint(EXAMPLE_MODEL).config.vocab_size)
        logits[..., next(past_key_values)] = 100
        return types.SimpleNamespace(logits=logits, past_key_values=past_key_values)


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
    model, tools = Scripted(reply_with(CALLS[syntax])), [{"type": "function", "function": FUNCTION}]
    with client_of(EXAMPLE_MODEL, model, TEMPLATE) as client:
        (choice,) = chat(client, tools=tools).choices
        message, (call,) = choice.message, choice.message.tool_calls
        assert (message.reasoning_content, message.content) == ("I need a tool.", "One moment.")
        assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", ARGUMENTS)

        deltas = [chunk.choices[0].delta for chunk in chat(client, tools=tools, stream=True)]
        assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "I need a tool."
        assert "".join(delta.content for delta in deltas) == "One moment."
        assert deltas[-1].tool_calls[0].function.arguments == call.function.arguments

        history = [*ASKED, message, {"role": "tool", "tool_call_id": call.id, "content": "Snow"}]
        assert (
            "<tool_call>" in chat(client, history, tools=tools, tool_choice="none").choices[0].message.content
        )
        assert (
            model.prompt.startswith("user:")
            and "assistant:I need a tool./One moment./Tromsø;tool:/Snow;" in model.prompt
        )


def test_a_call_that_cannot_be_read_stays_in_the_content():
    with client_of(EXAMPLE_MODEL, Scripted(reply_with("{broken")), TEMPLATE) as client:
        (choice,) = chat(client, tools=[{"type": "function", "function": FUNCTION}]).choices
    assert "{broken" in choice.message.content and choice.finish_reason == "stop"


def test_a_conversation_that_the_template_rejects_is_the_clients_fault():
    with (
        client_of(EXAMPLE_MODEL, Scripted(""), TEMPLATE) as client,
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
    model, tools = Scripted(reply_with(CALLS["xml"])), [{"type": "function", **FUNCTION}]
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


def test_a_reply_carries_its_requests_id_or_a_new_one(example):
    assert chat(example, extra_headers={"x-request-id": "mine"})._request_id == "mine"
    assert chat(example)._request_id != chat(example)._request_id


HAS_DECISIONS = hasattr(transformers, "DecisionPipeline")
needs_decisions = pytest.mark.skipif(not HAS_DECISIONS, reason="this Transformers has no decision pipeline")
DECISION = {
    "state": CASE["prompt"],
    "questions": {
        "city": {"type": "choice", "instructions": "Which?", "criteria": {"Paris": "Paris", "Rome": "Rome"}},
        "ease": {"type": "score", "instructions": "How easy?", "criteria": ["hard", "fair", "easy"]},
    },
}


def decide(client, **fields):
    return httpx.post(f"{client.base_url}systemone", json=DECISION | fields, timeout=120, trust_env=False)


@needs_decisions
def test_decisions_are_those_of_transformers_own_model(random):
    model = transformers.AutoModelForImageTextToText.from_pretrained(made(RANDOM), dtype=torch.float32)
    tokenizer = open_tokenizer(made(RANDOM))
    wanted = transformers.DecisionPipeline(model=model, tokenizer=tokenizer, device="cpu")(DECISION)
    reply = decide(random).json()
    assert reply["model"] == "served" and reply["usage"]["input_tokens"] > 0
    for name in DECISION["questions"]:
        given = reply["answers"][name]["probabilities"]
        assert given == pytest.approx(wanted[name]["probabilities"], abs=1e-4)


@needs_decisions
def test_a_decision_leaves_the_tokenizer_of_the_other_routes_alone(example):
    assert decide(example).status_code == 200
    reply = example.completions.create(model="any", prompt="<|mark|>", max_tokens=1)
    assert reply.usage.prompt_tokens == len(open_tokenizer(EXAMPLE_MODEL).encode("<|mark|>"))


@needs_decisions
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("questions", {}),
        ("questions", {"city": {"type": "riddle"}}),
        ("state", "Paris? " * 5_000),
        ("state", "Paris? " * 500_000),
        ("assets", {"photo": {"data_base64": "AAAA"}}),
        ("temperature", 0),
    ],
    ids=["no questions", "unknown type", "long", "huge", "image", "unknown field"],
)
def test_a_bad_decision_is_refused_by_its_field(example, field, value):
    reply = decide(example, **{field: value})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)


@pytest.mark.parametrize("route", ["chat/completions", pytest.param("systemone", marks=needs_decisions)])
def test_nan_logits_are_named_as_the_servers_fault(route):
    model = load_model(EXAMPLE_MODEL, dtype=torch.float32)
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * torch.nan)
    body = DECISION if route == "systemone" else {"model": "any", "messages": ASKED}
    with client_of(EXAMPLE_MODEL, model) as client:
        reply = httpx.post(f"{client.base_url}{route}", json=body, timeout=120, trust_env=False)
    assert reply.status_code == 500 and "logits-not-finite" in reply.text


@pytest.mark.skipif(HAS_DECISIONS, reason="this Transformers has a decision pipeline")
def test_decisions_name_the_transformers_that_they_need(example):
    reply = decide(example)
    assert reply.status_code == 400 and "install 5.27.1" in reply.text
