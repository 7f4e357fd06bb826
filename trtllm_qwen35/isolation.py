"""Runs a function on untrusted input in a child process, which a time limit or a crash may end.

Chat templates and grammars come from checkpoints and clients, and either can loop for ever.
"""

import faulthandler
import json
import os
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

_MOST_CHILDREN = 4


class IsolatedError(Exception):
    """The function raised, crashed or ran out of time."""


def _stop(children: list[subprocess.Popen[str]]) -> None:
    while children:
        with children.pop() as child:
            child.kill()


class IsolatedFunction:
    """Calls the function that a Python program gives to `answer_calls`. Children are kept between calls."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._command = [sys.executable, *arguments]
        self._idle: list[subprocess.Popen[str]] = []
        self._turn = threading.Semaphore(_MOST_CHILDREN)
        weakref.finalize(self, _stop, self._idle)

    def _idle_child(self) -> subprocess.Popen[str]:
        try:
            return self._idle.pop()
        except IndexError:
            return subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the parent, whose exit closes the pipe.
            )

    def __call__(self, seconds: float, *arguments: Any) -> Any:
        """The arguments and the result travel as JSON. The child's start does not count towards `seconds`."""
        with self._turn:
            child, started = self._idle_child(), time.monotonic()
            assert child.stdin and child.stdout
            print(json.dumps([seconds, arguments], default=str), file=child.stdin, flush=True)
            if not (line := child.stdout.readline()):
                _stop([child])
                late = time.monotonic() - started >= seconds
                raise IsolatedError(f"it ran for more than {seconds} seconds" if late else "it crashed")
            self._idle.append(child)
        answer = json.loads(line)
        if "error" in answer:
            raise IsolatedError(answer["error"])
        return answer["result"]


def answer_calls(function: Callable[..., Any]) -> None:
    """The child's main loop."""
    for line in sys.stdin:
        seconds, arguments = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)  # Unlike a Python signal, this interrupts C++.
        try:
            answer = {"result": function(*arguments)}
        except Exception as cause:
            answer = {"error": f"{type(cause).__name__}: {cause!s:.300}"}
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)
