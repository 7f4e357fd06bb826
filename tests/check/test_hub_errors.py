"""Each way in which the Hub fails gets its own fix. The Hub is a mock on loopback."""

import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL

COMMIT = "1" * 40
ANSWERS = {
    "gated": (403, "GatedRepo"),
    "limited": (429, ""),
    "cached": (429, ""),
    "absent": (404, "RepoNotFound"),
    "private": (401, ""),
    "moved": (404, "RevisionNotFound"),
    "down": (503, ""),
}
# The Hub's client reads its variables as it is imported, so each setting needs its own process.
EVERY_PATH = """
import json, logging, sys, time
from trtllm_qwen35 import Qwen35Error, check, open_checkpoint
from trtllm_qwen35.checkpoint.files import download_config
time.sleep = lambda _: None  # The client waits between its retries.
said = {name: [] for name in sys.argv[1:]}
logging.getLogger("trtllm_qwen35").addFilter(lambda record: said[name].append(record.getMessage()))
for name in said:
    said[name].append(str(check(f"acme/{name}").findings[0]))
    try:
        open_checkpoint(f"acme/{name}")
    except Qwen35Error as refused:
        said[name].append(str(refused))
    download_config(f"acme/{name}", None)
print(json.dumps(said))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.partition("acme/")[2].partition("/")[0].partition("?")[0]
        (status, code), body = ANSWERS[name], {}
        if name == "gated" and self.path.startswith("/api/"):  # Anyone may list a gated model's files.
            status, code = 200, ""
            body = {"id": "acme/gated", "sha": COMMIT, "siblings": [{"rfilename": "config.json", "size": 9}]}
            if "/tree/" in self.path:
                body = [{"type": "file", "path": "config.json", "size": 9, "oid": COMMIT}]
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def said_of(names, port, home, offline="0"):
    variables = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(home), "HF_HUB_OFFLINE": offline}
    command = [sys.executable, "-c", EVERY_PATH, *names]
    return json.loads(subprocess.check_output(command, env=os.environ | variables | {"NO_PROXY": "*"}))


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    """The model `cached` has only its config.json in the Hub's cache."""
    home = tmp_path_factory.mktemp("home")
    cached = home / "hub" / "models--acme--cached"
    for name, text in (
        ("refs/main", COMMIT),
        (f"snapshots/{COMMIT}/config.json", (EXAMPLE_MODEL / "config.json").read_text()),
    ):
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_text(text)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield said_of(ANSWERS, server.server_port, home)
        server.shutdown()


def assert_fix(messages, fix, count=3):
    assert [fix in message.partition("fix: ")[2] for message in messages] == [True] * count, messages


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("gated", "accept its terms at https://huggingface.co/acme/gated"),
        ("limited", "wait a few minutes"),
        ("absent", "check the name"),
        ("private", "check the name"),
        ("moved", "branches, tags or commits"),
        ("down", "try again later"),
    ],
)
def test_an_http_error(said, name, fix):
    assert_fix(said[name], fix)


def test_a_partial_download_does_not_hide_the_hubs_error(said):
    assert_fix(said["cached"], "wait a few minutes", count=2)


@pytest.mark.parametrize(("offline", "fix"), [("1", "unset HF_HUB_OFFLINE"), ("0", "check the connection")])
def test_no_connection(tmp_path, offline, fix):
    with socket.socket() as closed:  # It is bound and does not listen, so connections are refused.
        closed.bind(("127.0.0.1", 0))
        assert_fix(said_of(["model"], closed.getsockname()[1], tmp_path, offline)["model"], fix)
