"""An OpenAI-style server on loopback, whose parts a test replaces. Transformers writes its completions."""

import contextlib
import functools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

from trtllm_qwen35 import load_model
from trtllm_qwen35.hosts.adapters.tokenizer import load_tokenizer

_LOCK = threading.Lock()
tokenizer_of = functools.cache(load_tokenizer)
_model_of = functools.cache(lambda folder: load_model(folder, dtype=torch.float32))


@functools.cache
def _greedy(folder, ids, max_tokens, stop):
    inputs = torch.tensor([ids])
    options = {"do_sample": False, "max_new_tokens": max_tokens, "eos_token_id": stop, "pad_token_id": 0}
    output = _model_of(folder).generate(inputs, attention_mask=torch.ones_like(inputs), **options)
    return tuple(output[0, len(ids) :].tolist())


class Fake:
    """`ids_for` is the request field, with its value, for which it gives token ids. It refuses others."""

    ids_for = ("return_token_ids", True)
    owner = "someone"

    def __init__(self, folder):
        self.folder, self.tokenizer = folder, tokenizer_of(folder)
        self.stop, self.requests = self.tokenizer.eos_token_id, []

    def tokens(self, ids, max_tokens):
        with _LOCK:
            return _greedy(self.folder, tuple(ids), max_tokens, self.stop)

    def complete(self, body):
        if body.get("stream"):
            return 400, {"message": "completions are not streamed"}
        extras = {*body.items()} - {
            (key, body[key]) for key in ("model", "prompt", "max_tokens", "temperature")
        }
        if extras - {self.ids_for}:
            return 400, {"message": f"unexpected {extras}"}
        ids = self.tokenizer.encode(body["prompt"])
        tokens = self.tokens(ids, body["max_tokens"])
        choice = {
            "text": self.tokenizer.decode(tokens, skip_special_tokens=True),
            "finish_reason": "stop" if tokens[-1] == self.stop else "length",
            "token_ids": tokens if extras else None,
        }
        return 200, {
            "choices": [choice],
            "usage": {"prompt_tokens": len(ids), "completion_tokens": len(tokens)},
        }

    def message(self, body):
        """The chat reply and its finish reason."""
        prompt = self.tokenizer.apply_chat_template(
            body["messages"], add_generation_prompt=True, tokenize=False
        )
        request = {"model": "", "prompt": prompt, "max_tokens": body["max_tokens"], "temperature": 0}
        (choice,) = self.complete(request)[1]["choices"]
        return {"content": choice["text"]}, choice["finish_reason"]

    def chat(self, body):
        message, finish = self.message(body)
        if not body["stream"]:
            return 200, {"choices": [{"message": message, "finish_reason": finish}]}
        deltas = [{"role": "assistant"}]
        for key in ("reasoning", "reasoning_content", "content"):
            deltas += [{key: piece} for piece in _pieces(message.get(key) or "")]
        for index, call in enumerate(message.get("tool_calls", ())):
            start = call | {"index": index, "function": {"name": call["function"]["name"]}}
            rest = (
                {"index": index, "function": {"arguments": p}} for p in _pieces(call["function"]["arguments"])
            )
            deltas += [{"tool_calls": [part]} for part in (start, *rest)]
        events = [{"choices": [{"delta": delta, "finish_reason": None}]} for delta in deltas]
        events += [{"choices": [{"delta": {}, "finish_reason": finish}]}, {"choices": [], "usage": {}}]
        lines = (f"data: {json.dumps(event, ensure_ascii=False)}\r\n\r\n" for event in events)
        return 200, ": ping\n\n" + "".join(lines) + "data: [DONE]\n\n"

    def __call__(self, handler, body):
        if body is not None:
            self.requests.append((handler.path, body))
        if handler.path == "/v1/models":
            return 200, {"data": [{"id": "served", "owned_by": self.owner}]}
        return {"/v1/completions": self.complete, "/v1/chat/completions": self.chat}[handler.path](body)


def _pieces(text):
    return [text[start : start + 3] for start in range(0, len(text), 3)]


@contextlib.contextmanager
def listening(answer, port=0):
    """Yields the URL. `answer(handler, body)` returns a status and a body, or None if it wrote its own."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with contextlib.suppress(ConnectionError):
                if result := answer(self, json.loads(sent) if sent else None):
                    status, body = result
                    self.send_response(status)
                    self.end_headers()
                    self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 32

    with Server(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def errors(report):
    return [finding.code for finding in report.findings if finding.severity == "error"]


def codes(report):
    return [finding.code for finding in report.findings]
