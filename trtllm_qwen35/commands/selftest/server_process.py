"""Runs a server on a free loopback port, and leaves none of its processes behind."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO

import psutil

from ...findings import Qwen35Error, refusal
from ..smoke.client import Client

_LOOPBACK = "127.0.0.1"
_LOG_LINES, _LOG_CHARACTERS = 30, 6000
_SECONDS_TO_EXIT = 15


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen[bytes]
    output: IO[bytes]

    def log(self) -> str:
        descriptor = self.output.fileno()
        # pread leaves alone the file position, which the server shares.
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def end_of_log(self) -> str:
        return "\n".join(self.log()[-_LOG_CHARACTERS:].strip().splitlines()[-_LOG_LINES:]) or "(nothing)"


def _free_port() -> int:
    with socket.create_server((_LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


def _answers(url: str) -> bool:
    try:
        Client(url, None, timeout=5)  # asks for the list of models
    except Qwen35Error as failed:
        if failed.findings[0].code == "option-invalid":  # waiting won't mend that
            raise
        return False
    return True


def _wait_for(server: Server, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not _answers(server.url):
        if (status := server.process.poll()) is not None:
            what, fix = f"exited with status {status} as it started", "mend the cause that its log names"
        elif time.monotonic() > deadline:
            what, fix = f"had not started after {timeout:g} seconds", "raise --timeout, if it was still busy"
        else:
            time.sleep(0.25)
            continue
        raise refusal("server-start-failed", f"the server {what}. Its log ends:\n{server.end_of_log()}", fix)


def _stop(process: subprocess.Popen[bytes]) -> None:
    workers = []
    try:
        if process.poll() is None:
            # MPI takes its workers out of the process group.
            workers = psutil.Process(process.pid).children(recursive=True)
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_EXIT)
    finally:  # a second Ctrl-C only cuts the wait short
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        for worker in workers:
            with contextlib.suppress(psutil.Error):
                worker.kill()
        process.wait()


@contextlib.contextmanager
def running(
    command: Sequence[str], timeout: float, variables: Mapping[str, str] | None = None
) -> Iterator[Server]:
    """Runs a server with `--host` and `--port`. Raises `Qwen35Error` unless it answers in `timeout`."""
    port = _free_port()
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                [*command, "--host", _LOOPBACK, "--port", str(port)],
                env={**os.environ, **(variables or {}), "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as cause:
            message = f"{command[0]} can't be run: {cause.strerror}"
            raise refusal("server-start-failed", message, "install the package that has it again") from cause
        try:
            server = Server(f"http://{_LOOPBACK}:{port}", process, output)
            _wait_for(server, timeout)
            yield server
        finally:
            _stop(process)
