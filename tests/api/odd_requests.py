"""Seeded requests with odd and extreme values, for every generating route."""

from tests.fixtures.scripted import READ_FILE

_USER = {"role": "user", "content": "Hi"}
_ROUTES = {
    "completions": {"prompt": "Hi", "max_tokens": 6},
    "chat/completions": {"messages": [_USER], "max_tokens": 6},
    "responses": {"input": "Hi", "max_output_tokens": 6},
    "messages": {"messages": [_USER], "max_tokens": 6},
}
_SCHEMAS = (
    {},
    {"$ref": "#"},
    {"type": "nothing"},
    {"enum": []},
    {"type": "string", "pattern": "(["},
    {"type": "object", "properties": 3},
    {
        "type": "object",
        "properties": {"a": {"$ref": "#/missing"}, "b": None, "c": {"enum": []}},
        "required": [{}],
    },
    {"type": "integer", "minimum": 5, "maximum": 1},
)
_COMMON = {
    "temperature": (0, 1e-300, 1e300, -1, "hot"),
    "top_k": (-1, 0, 1, 2**62, -2),
    "top_p": (0, 1e-300, 1, 2),
    "min_p": (0, 1, 1e-300),
    "seed": (0, -(2**63), 2**64 - 1, 2**64),
    "repetition_penalty": (1e-300, 1e300, 0, 2),
    "presence_penalty": (-2, 2, 3),
    "frequency_penalty": (-2, 2),
    "logit_bias": ({"0": -100, "383": 100}, {"384": 1}, {"-1": 1}, {"200": 100}, {"x": 1}),
    "stop": ("", [""], ["\ufffd"], ["l"] * 64, "x" * 2000),
    "stop_token_ids": ([0], [383, 383], [384], list(range(256)), [-1]),
    "min_tokens": (0, 5, 6, 7, 10**12),
    "ignore_eos": (True,),
    "stream": (True,),
    "truncate_prompt_tokens": (1, 0, 10**12),
    "prompt_ignore_length": (10**30,),
    "cache_salt": ("", "s"),
}
_CHOICES = {
    "n": (0, 2, 9),
    "max_tokens": (0, 1, -1),
    "echo": (True,),
    "response_format": (
        *({"type": "json_schema", "json_schema": {"schema": schema}} for schema in _SCHEMAS),
        {"type": "regex", "regex": "("},
        {"type": "regex", "regex": "a"},
        {"type": "ebnf", "ebnf": "root ::= root"},
        {"type": "ebnf", "ebnf": 'root ::= "a" [^\\x00-\\U0010ffff]'},
        {"type": "structural_tag", "format": {"type": "json_schema"}},
    ),
}
_CONVERSATION = {
    "thinking_token_budget": (0, 1, 10**30, -1),
    "chat_template": ("{{ 1 / 0 }}", "{% if %}", "{{ '' }}", "{{ '%c' % 55296 }}"),
    "chat_template_kwargs": ({"messages": []}, {"thinking_budget": "many"}, {"enable_thinking": False}),
}
_OWN = {
    "completions": _CHOICES
    | {"prompt": ("", [], [[]], [384], [0], ["a", ""], [[1], [2]]), "logprobs": (0, 20, 21)},
    "chat/completions": _CHOICES
    | _CONVERSATION
    | {
        "messages": (
            [],
            [{"role": "assistant"}],
            [_USER, {"role": "system", "content": ""}],
            [_USER | {"content": []}],
        ),
        "tools": tuple(
            [{"type": "function", "function": READ_FILE | {"parameters": schema, "strict": strict}}]
            for schema in _SCHEMAS
            for strict in (False, True)
        ),
        "tool_choice": ("required", "none", {"function": {"name": "missing"}}),
        "logprobs": (True,),
        "prompt_token_ids": ([], [1], [999]),
        "continue_final_message": (True,),
    },
    "responses": _CONVERSATION
    | {
        "input": ("", [], [{"type": "function_call"}], [{}]),
        "top_logprobs": (20,),
        "previous_response_id": ("",),
    },
    "messages": _CONVERSATION
    | {
        "messages": ([], [_USER | {"content": []}], [_USER, {"role": "assistant", "content": "<think>"}]),
        "thinking": ({"type": "enabled", "budget_tokens": 0}, {"type": "what"}),
        "tool_choice": ({"type": "any"}, {"type": "tool"}),
    },
}


def odd_request(rng):
    route = rng.choice([*_ROUTES, "chat/completions", "completions"])
    common = rng.sample(sorted(_COMMON), rng.randint(0, 2))
    own = rng.sample(sorted(_OWN[route]), rng.randint(0, 2))
    values = _COMMON | _OWN[route]
    return route, _ROUTES[route] | {name: rng.choice(values[name]) for name in (*common, *own)}
