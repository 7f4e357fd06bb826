"""Child processes with the rig installed. This is the only part that runs in pytest's own process."""

import concurrent.futures
import http.client
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from . import child

ROOT = Path(__file__).parents[3]
HOST_TRANSFORMERS = "4.57.3"


class RemoteError(Exception):
    """An exception in the child, whose class may not be importable here."""

    def __init__(self, type_name, message, traceback):
        super().__init__(type_name, message, traceback)
        self.type_name, self.message, self.traceback = type_name, message, traceback

    def __str__(self):
        return f"{self.type_name}: {self.message}\n\nIn the host process:\n{self.traceback}"


def environment(transformers=HOST_TRANSFORMERS, env=None):
    """Variables for a child that sees that version of Transformers (None: the installed one)."""
    variables = {
        "OMP_NUM_THREADS": "1",
        **os.environ,
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
        # Keeps bytecode out of the host's tree without compiling it at every start.
        "PYTHONPYCACHEPREFIX": os.environ.get("PYTHONPYCACHEPREFIX", str(Path(sys.prefix, "pycache"))),
        **{name: str(value) for name, value in (env or {}).items()},
    }
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    paths = [Path(sys.prefix, "overlays", "numpy"), ROOT, variables.get("PYTHONPATH")]
    if transformers is not None:
        overlay = Path(sys.prefix, "overlays", f"transformers-{transformers}")
        if not overlay.is_dir():
            pytest.skip(f"no Transformers {transformers} in {overlay.parent}: run make setup")
        paths.insert(0, overlay)
    return {**variables, "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}


class _Child:
    def __init__(self, arguments, variables, **options):
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._final_log = None
        self.process = subprocess.Popen(
            [sys.executable, "-m", *map(str, arguments)],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            **options,
        )

    @property
    def log(self):
        """All that the child has printed or logged."""
        if self._final_log is not None:
            return self._final_log
        descriptor = self._output.fileno()
        # pread leaves alone the file position, which the child shares.
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def close(self):
        self.process.kill()
        self.process.wait()
        self._final_log = self.log
        self._output.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


class HostProcess(_Child):
    """Runs top-level functions, pickled by name. `output` is what the latest call printed or logged."""

    def __init__(self, tree, transformers=HOST_TRANSFORMERS, env=None, import_host=True, timeout=600):
        variables = environment(transformers, env)
        self.timeout, self.output = timeout, ""
        self._connection, far_end = multiprocessing.Pipe()
        with far_end:
            super().__init__([child.__name__, tree, far_end.fileno()], variables, pass_fds=[far_end.fileno()])
        if import_host:
            try:
                self.call(child.import_host)
            except BaseException:
                self.close()
                raise

    def call(self, function, /, *args, **kwargs):
        __tracebackhide__ = True
        message, start = pickle.dumps((function, args, kwargs)), len(self.log)
        try:
            self._connection.send_bytes(message)
            if not self._connection.poll(self.timeout):
                raise TimeoutError(f"no answer in {self.timeout} s")
            answer = self._connection.recv_bytes()
        except (EOFError, OSError) as error:
            self.close()
            raise RuntimeError(f"the host process is gone ({error!r}):\n{self.log[-8000:]}") from None
        self.output = self.log[start:]
        print(self.output, end="")  # for pytest to show with a failure
        succeeded, result = pickle.loads(answer)
        if not succeeded:
            raise RemoteError(*result)
        return result

    def close(self):
        self._connection.close()
        super().close()


class HostGroup:
    """A process for each rank. `call` runs a function on all of them, and returns each one's result."""

    def __init__(self, tree, size):
        self.tree, self.size, self.ranks = tree, size, []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        world = {"HOST_RIG_WORLD_SIZE": self.size, "HOST_RIG_STORE": Path(self._folder.name, "store")}
        for rank in range(self.size):
            self.ranks.append(HostProcess(self.tree, env=world | {"HOST_RIG_RANK": rank}, import_host=False))
        self.call(child.import_host)

    def call(self, function, /, *args, **kwargs):
        if not self.ranks:
            self._start()
        with concurrent.futures.ThreadPoolExecutor(self.size) as pool:
            calls = [pool.submit(rank.call, function, *args, **kwargs) for rank in self.ranks]
            done, _ = concurrent.futures.wait(calls, return_when=concurrent.futures.FIRST_EXCEPTION)
            failures = [call.exception() for call in done if call.exception()]
            # Ranks that don't fail too are waiting for the one that did. The next call starts afresh.
            stuck = failures and concurrent.futures.wait(calls, timeout=10).not_done
            for rank in self.ranks if stuck else ():
                rank.process.kill()
        if stuck:
            self.close()
        if failures:
            raise failures[0]
        return [call.result() for call in calls]

    def close(self):
        if self.ranks:
            while self.ranks:
                self.ranks.pop().close()
            self._folder.cleanup()


class ServerError(RuntimeError):
    """The server did not come up. The message holds its log."""


class Server(_Child):
    """The host's real `trtllm-serve` on a free loopback port.

    It warms up with a step of `step_tokens`, which takes a minute at the host's default of 8192.
    """

    def __init__(
        self,
        tree,
        checkpoint,
        *serve_args,
        transformers=HOST_TRANSFORMERS,
        env=None,
        timeout=300,
        step_tokens=1280,
    ):
        variables = environment(transformers, env)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        address = ["--host", "127.0.0.1", "--port", self.port]
        limit = ["--max_num_tokens", step_tokens] if step_tokens else []
        super().__init__([__package__, tree, checkpoint, *address, *limit, *serve_args], variables)
        try:
            self._wait(time.monotonic() + timeout)
        except BaseException:
            self.close()
            raise

    def _wait(self, deadline):
        while not self._is_healthy():
            if self.process.poll() is not None:
                raise ServerError(f"trtllm-serve exited with {self.process.returncode}:\n{self.log}")
            if time.monotonic() > deadline:
                raise ServerError(f"trtllm-serve did not answer in time:\n{self.log}")
            time.sleep(0.2)

    def _is_healthy(self):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=5)
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False
        finally:
            connection.close()
