"""Servers that are absent, slow or malformed, and the API key."""

import asyncio
import contextlib
import shutil
import socket
import ssl
import subprocess
import threading
from http.server import ThreadingHTTPServer

import pytest

import trtllm_qwen35
from tests.smoke.fake_server import errors, listening
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL
from trtllm_qwen35.commands.smoke import API_KEY_VARIABLE, client

KEY = "sk-only-for-this-test"


def smoke(url, **options):
    return trtllm_qwen35.smoke(EXAMPLE_MODEL, url=url, **options)


def test_nothing_listens():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        report = smoke(f"127.0.0.1:{bound.getsockname()[1]}", wait=0)
    assert errors(report) == ["server-unreachable"] and "refused" in report.findings[0].message


@pytest.mark.parametrize("start", [b"", b"HTTP/1.0 200 OK\r\nX: ", b"HTTP/1.0 200 OK\r\n\r\n"])
def test_silence_and_a_trickle_both_end(start):
    over = threading.Event()

    def trickle(handler, _):
        handler.wfile.write(start)
        while not over.wait(0.02):
            handler.wfile.write(b" " * bool(start))

    with listening(trickle) as url:
        report = smoke(url, timeout=0.3)
        over.set()
    assert errors(report) == ["server-timeout"]


@pytest.mark.parametrize(
    "body",
    [
        "<html>It works</html>",
        "",
        "[" * 100_000,
        [],
        {"choices": []},
        {"choices": [7]},
        {"choices": [{"text": "", "token_ids": [5] * 9999, "finish_reason": "length"}]},
        {"choices": [{"text": 7, "finish_reason": "stop"}]},
        {"choices": [{"text": "", "token_ids": [-1], "finish_reason": "stop"}]},
        {"choices": [{"text": "", "finish_reason": "stop"}], "usage": {"prompt_tokens": "9"}},
    ],
    ids=lambda body: str(body)[:40],
)
@pytest.mark.parametrize("model", [None, "named"])
def test_malformed_body(body, model):
    with listening(lambda *_: (200, body)) as url:
        assert errors(smoke(url, model=model)) == ["server-malformed"]


def test_another_protocol_and_an_endless_reply(monkeypatch):
    with listening(lambda handler, _: handler.wfile.write(b"SSH-2.0\r\n") and None) as url:
        assert errors(smoke(url)) == ["server-malformed"]
    monkeypatch.setattr(client, "MAX_REPLY_BYTES", 100)
    with listening(lambda *_: (200, " " * 200)) as url:
        assert "does not end" in str(smoke(url))


@pytest.mark.parametrize("status", [200, 400, 404, 500])
def test_the_servers_own_error_is_quoted(status):
    with listening(lambda *_: (status, {"error": {"message": "out of blocks"}})) as url:
        report = smoke(url, model="named")
    assert errors(report) == ["server-error"] and "out of blocks" in report.findings[0].message


def test_a_stream_that_breaks_off_is_malformed():
    with listening(lambda *_: (200, 'data: {"choices": [{"delta": {"content": "a"}}]}\n\n')) as url:
        asking = client.Client(url, "named", 60)
        with pytest.raises(trtllm_qwen35.Qwen35Error, match=r"server-malformed.*finish_reason"):
            asking.chat([], 1, stream=True)


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_spellings_of_the_address(suffix):
    with listening(lambda handler, _: (200, {"data": [{"id": handler.path}]})) as url:
        assert client.Client(f"{url}/proxy{suffix}", None, 60).model == "/proxy/v1/models"


@pytest.mark.parametrize(
    "form", ["ftp://{}", "http://me:secret@{}", "http://{}/?key=secret", "http://{}x", ""]
)
def test_bad_addresses_are_refused_and_not_repeated(form):
    with listening(lambda *_: (500, "")) as url:
        report = smoke(form.format(url.removeprefix("http://")))
    assert errors(report) == ["option-invalid"] and "secret" not in str(report)


def test_key_is_sent_and_never_shown(monkeypatch):
    monkeypatch.setenv(API_KEY_VARIABLE, KEY)
    with listening(lambda handler, _: (401, f"bad key: {handler.headers['Authorization']}")) as url:
        report = smoke(url)
        assert errors(report) == ["server-unauthorized"] and "bad key: Bearer <API key>" in str(report)
        monkeypatch.setenv(API_KEY_VARIABLE, f"{KEY}\nmore")
        assert errors(smoke(url)) == ["option-invalid"] and KEY not in str(smoke(url))


def test_neither_redirects_nor_proxies_get_the_key(monkeypatch):
    seen = []

    def redirect(handler, _):
        handler.send_response(307)
        handler.send_header("Location", f"{elsewhere}/v1/models")
        handler.end_headers()

    with listening(lambda *request: seen.append(request)) as elsewhere, listening(redirect) as url:
        monkeypatch.setenv(API_KEY_VARIABLE, KEY)
        monkeypatch.setenv("http_proxy", elsewhere)
        report = smoke(url)
    assert (errors(report), seen) == (["server-error"], []) and "redirects" in report.findings[0].fix


def test_a_server_that_hangs_up_is_unreachable():
    with listening(lambda *_: None) as url:
        assert errors(smoke(url, model="named")) == ["server-unreachable"]


def test_the_caller_may_run_an_event_loop():
    async def first_model(url):
        return client.Client(url, None, 60).model

    with listening(lambda *_: (200, {"data": [{"id": "served"}]})) as url:
        assert asyncio.run(first_model(url)) == "served"


@pytest.fixture
def certificate(tmp_path, monkeypatch):
    """Makes `listening` speak TLS, with this self-signed certificate."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    file, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", file, "-keyout", key], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(file, key)

    def accept(server):
        connection, address = server.socket.accept()
        return context.wrap_socket(connection, server_side=True), address

    monkeypatch.setattr(ThreadingHTTPServer, "get_request", accept)
    return file


def test_a_private_certificate_works_once_it_is_trusted(certificate, monkeypatch):
    with listening(lambda *_: (200, {"data": [{"id": "served"}]})) as url:
        url = url.replace("http:", "https:")
        with pytest.raises(trtllm_qwen35.Qwen35Error, match=r"server-unreachable.*CERTIFICATE_VERIFY_FAILED"):
            client.Client(url, None, 60)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert client.Client(url, None, 60).model == "served"


def test_a_trickle_over_tls_ends(certificate, monkeypatch):
    over = threading.Event()

    def trickle(handler, _):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\nX: ")
        with contextlib.suppress(ssl.SSLError):
            while not over.wait(0.02):
                handler.wfile.write(b" ")

    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with listening(trickle) as url:
        report = smoke(url.replace("http:", "https:"), timeout=0.5)
        over.set()
    assert errors(report) == ["server-timeout"]
