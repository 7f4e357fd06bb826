"""`smoke --url` waits for a server that is starting, and for nothing else."""

import contextlib
import errno
import socket
from types import SimpleNamespace

import pytest

import trtllm_qwen35
from tests.smoke.fake_server import Fake, errors, listening
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL
from trtllm_qwen35.commands.smoke import client

LOADING = 503, {"error": {"code": 503, "message": "Loading model", "type": "unavailable_error"}}


class Clock:
    """It stands in for the client's `time`, so that a wait takes none."""

    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(client, "time", Clock())
    return client.time


def smoke(url, **options):
    return trtllm_qwen35.smoke(EXAMPLE_MODEL, url=url, max_tokens=24, long_prompt=0, parsers=False, **options)


@pytest.fixture
def closed():
    """The port is held, and nothing listens on it."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        port = bound.getsockname()[1]
        yield SimpleNamespace(port=port, url=f"http://127.0.0.1:{port}", release=bound.close)


@pytest.mark.parametrize("model", [None, "named"])
def test_a_server_that_refuses_then_loads_then_serves_passes(clock, closed, caplog, model):
    right = Fake(EXAMPLE_MODEL)

    def answer(handler, body):
        """It lists its model a while before it can run it."""
        return LOADING if clock.now < (3 if body else 2) else right(handler, body)

    def sleep(seconds):
        clock.now += seconds
        if clock.now == 1:
            closed.release()
            stack.enter_context(listening(answer, closed.port))

    clock.sleep = sleep
    with contextlib.ExitStack() as stack:
        report = smoke(closed.url, model=model)
    assert report.ok and clock.now == 3, str(report)
    assert caplog.text.count("waiting up to 900 seconds") == 1


@pytest.mark.parametrize("wait", [0, 2.2])
def test_the_wait_ends_at_its_limit(clock, closed, wait):
    report = smoke(closed.url, wait=wait)
    assert errors(report) == ["server-unreachable"] and clock.now == pytest.approx(wait)
    assert "refused" in str(report) and ("raise --wait" in str(report)) == bool(wait)


def test_a_server_that_stays_unavailable_is_quoted():
    with listening(lambda *_: LOADING) as url:
        report = smoke(url, wait=2)
    assert (
        errors(report) == ["server-error"] and "after 2 seconds" in str(report) and "Loading" in str(report)
    )


@pytest.mark.parametrize(
    ("failure", "waits"),
    [
        (socket.gaierror(socket.EAI_NONAME, "Name or service not known"), False),
        (OSError(errno.EADDRNOTAVAIL, "Cannot assign requested address"), True),
    ],
    ids=["unknown host", "localhost without IPv6"],
)
def test_other_failures_to_connect(clock, closed, monkeypatch, failure, waits):
    def connect(*_, **__):
        raise failure

    monkeypatch.setattr(socket, "create_connection", connect)
    assert errors(smoke(closed.url, wait=1)) == ["server-unreachable"] and bool(clock.now) == waits


@pytest.mark.parametrize(("scheme", "status"), [("https", 200), ("ftp", 200), ("http", 401), ("http", 500)])
def test_what_waiting_cannot_cure_fails_at_once(clock, scheme, status):
    with listening(lambda *_: (status, "")) as url:
        report = smoke(url.replace("http", scheme), wait=1, timeout=5)
    assert not report.ok and not clock.now


def test_a_server_that_has_replied_is_not_waited_for_again(clock):
    right = Fake(EXAMPLE_MODEL)
    with listening(lambda *request: LOADING if len(right.requests) > 1 else right(*request)) as url:
        assert errors(smoke(url, wait=1)) == ["server-error"] and not clock.now


@pytest.mark.parametrize("wait", [-1, float("nan"), float("inf")])
def test_a_wait_that_is_no_duration_is_refused(wait):
    with listening(lambda *_: (500, "")) as url:
        assert errors(smoke(url, wait=wait)) == ["option-invalid"]
