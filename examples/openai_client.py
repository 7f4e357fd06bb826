"""Stream reasoning and answer tool calls with the `openai` client.

    trtllm-qwen35 serve CKPT
    python examples/openai_client.py --base_url http://localhost:8000/v1

A native host needs the parsers that `serve` chooses. Without them, reasoning and tool calls arrive as plain
content.
"""

import argparse
import json
from typing import Any

from openai import OpenAI

Message = dict[str, Any]

MAX_TURNS = 8
TOOLS: list[Any] = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "The weather in a city now.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string"}},
                "required": ["city"],
            },
        },
    }
]


def get_weather(city: str) -> dict[str, Any]:
    return {"city": city, "celsius": 18}  # call your own service here


FUNCTIONS = {"get_weather": get_weather}


def run_tool(name: str, arguments: str) -> str:
    """A bad call goes back to the model, which can then correct it."""
    try:
        return json.dumps(FUNCTIONS[name](**json.loads(arguments)))
    except (KeyError, TypeError, ValueError) as error:
        return json.dumps({"error": repr(error)})


def stream_turn(client: OpenAI, model: str, messages: list[Any]) -> Message:
    """Print one reply as it arrives, and return it as a message for the history."""
    texts = {"reasoning_content": "", "content": ""}
    calls: dict[int, Message] = {}
    for chunk in client.chat.completions.create(model=model, messages=messages, tools=TOOLS, stream=True):
        if not chunk.choices:  # usage figures
            continue
        choice = chunk.choices[0]
        for field in texts:
            # reasoning_content is not in OpenAI's schema, so it may be absent.
            if piece := getattr(choice.delta, field, None):
                print(piece if texts[field] else f"\n[{field}] {piece}", end="", flush=True)
                texts[field] += piece
        for part in choice.delta.tool_calls or ():  # a call arrives in pieces that share an index
            empty = {"id": "", "type": "function", "function": {"name": "", "arguments": ""}}
            call = calls.setdefault(part.index, empty)
            call["id"] = call["id"] or part.id
            if part.function:
                call["function"]["name"] += part.function.name or ""
                call["function"]["arguments"] += part.function.arguments or ""
        if choice.finish_reason == "length":
            raise SystemExit("\nThe reply was cut off: raise the server's max_seq_len.")
    # Reasoning goes back as `reasoning`: TensorRT-LLM 1.2.0rc1 rejects `reasoning_content` in a request.
    reply = {"role": "assistant", "reasoning": texts["reasoning_content"], "content": texts["content"]}
    return reply | ({"tool_calls": list(calls.values())} if calls else {})


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Stream reasoning and answer tool calls.")
    parser.add_argument("question", nargs="?", default="Is it warmer in Paris or in Rome?")
    parser.add_argument("--base_url", default="http://localhost:8000/v1", help="default: %(default)s")
    args = parser.parse_args(argv)

    client = OpenAI(base_url=args.base_url, api_key="unused")  # the client insists on a key
    model = client.models.list().data[0].id
    messages: list[Message] = [{"role": "user", "content": args.question}]
    for _ in range(MAX_TURNS):
        reply = stream_turn(client, model, messages)
        if "tool_calls" not in reply:
            print()
            return
        messages.append(reply)
        for call in reply["tool_calls"]:
            result = run_tool(**call["function"])
            print(f"\n[{call['function']['name']}] {result}", end="")
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    raise SystemExit(f"\nNo answer after {MAX_TURNS} turns.")


if __name__ == "__main__":
    main()
