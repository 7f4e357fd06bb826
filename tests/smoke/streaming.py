"""A server that streams completions, and a clock that makes their timing exact."""

import contextlib
import itertools
import json
import time
from types import SimpleNamespace
from unittest import mock

from tests.smoke.fake_server import Fake
from trtllm_qwen35.commands.smoke import transport

WORD = " Paris"
"""The example's tokenizer makes one token of this."""


def event(text=None, tokens=None):
    choices = [] if text is None else [{"text": text}]
    return f"data: {json.dumps({'choices': choices, 'usage': {'completion_tokens': tokens}})}\n\n"


class Streaming(Fake):
    """It refuses a streamed request that has one of the fields in `refuses`."""

    refuses = ()

    def complete(self, body):
        if not body.get("stream"):
            return super().complete(body)
        if any(f'"{field}"' in json.dumps(body) for field in self.refuses):
            return 400, {"message": "unknown field"}
        usage = event(tokens=body["max_tokens"]) if "stream_options" in body else ""
        return 200, event(WORD) * body["max_tokens"] + usage + "data: [DONE]\n\n"


@contextlib.contextmanager
def ticking(read_size=None):
    """Each read takes one second on the transport's clock, and gets one event's worth of bytes by default."""
    read, size = transport._ReadMonitor._read, read_size or len(event(WORD))
    clock = SimpleNamespace(monotonic=time.monotonic, perf_counter=itertools.count().__next__)
    with (
        mock.patch.object(transport, "time", clock),
        mock.patch.object(
            transport._ReadMonitor, "_read", lambda self, inner, _, timeout: read(self, inner, size, timeout)
        ),
    ):
        yield
