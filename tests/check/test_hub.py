"""`check` on a Hub id, against a mock of the Hub on loopback."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.fixtures import edited, made
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL

from .support import run_check

COMMIT = "1" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files = {file.name: file for file in self.server.folder.iterdir() if file.is_file()}
        body, status = b"{}", 404
        if self.path.startswith("/api/models/acme/model"):
            siblings = [{"rfilename": name, "size": file.stat().st_size} for name, file in files.items()]
            body, status = json.dumps({"id": "acme/model", "sha": COMMIT, "siblings": siblings}).encode(), 200
        elif self.path.startswith(f"/acme/model/resolve/{COMMIT}/"):
            body, status = files[self.path.rpartition("/")[2]].read_bytes(), 200
            if self.server.ranges:
                body, status = body[: int(re.fullmatch(r"bytes=0-(\d+)", self.headers["Range"])[1]) + 1], 206
            self.server.sent[self.path.rpartition("/")[2]] = len(body)
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = edited(made("moe-text-nvfp4"), tmp_path / "model", shards=2)
        server.sent, server.ranges, server.home = {}, True, tmp_path / "home"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def check_on(hub, name="acme/model", *flags):
    variables = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(hub.home),
        "NO_PROXY": "*",
    }
    command = [
        sys.executable,
        "-m",
        "trtllm_qwen35",
        "check",
        name,
        "--json",
        "--gpu=rtx5090",
        "--trtllm=1.2.1",
        *flags,
    ]
    done = subprocess.run(
        command, env=os.environ | variables | {"HF_HUB_OFFLINE": "0"}, capture_output=True, text=True
    )
    return json.loads(done.stdout)


def test_reads_only_small_files_and_headers_and_says_so(hub):
    report = check_on(hub)
    assert report["ok"] and report["memory"] == run_check(hub.folder).figures["memory"]
    assert "only JSON files and headers were read" in report["findings"][-1]["message"]
    shards = {name: count for name, count in hub.sent.items() if name.endswith(".safetensors")}
    assert len(shards) == 2 and "tokenizer.json" not in hub.sent
    for name, count in shards.items():
        header = 8 + int.from_bytes((hub.folder / name).read_bytes()[:8], "little")
        assert count == max(header, 65536)


def test_the_processors_files_are_read_for_vision(hub, monkeypatch):
    hub.folder = EXAMPLE_MODEL
    monkeypatch.setenv("TRTLLM_QWEN35_VISION", "1")
    assert check_on(hub)["ok"] and "preprocessor_config.json" in hub.sent


def test_model_kwargs_apply(hub, tmp_path):
    (tmp_path / "opts.yaml").write_text("model_kwargs: {moe_intermediate_size: 64}")
    report = check_on(hub, "acme/model", f"--config={tmp_path}/opts.yaml")
    assert not report["ok"] and report["findings"][0]["code"] == "tensor-misshapen"


def test_a_mirror_that_ignores_ranges(hub):
    hub.ranges = False
    assert check_on(hub)["ok"]


def test_a_truncated_upload_is_named_by_its_hub_path(hub):
    shard = sorted(hub.folder.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-5])
    (found,) = check_on(hub)["findings"]
    assert (found["code"], found["place"]) == ("shard-damaged", f"acme/model/{shard.name}")


def test_an_unknown_id(hub):
    assert [found["code"] for found in check_on(hub, "acme/other")["findings"]] == ["checkpoint-not-found"]


def test_a_conversion_is_tried_without_the_weights(hub):
    hub.folder = made("dense-vlm-recipe")
    found = check_on(hub, "acme/model", "--trtllm=1.3.0rc15")["findings"][0]
    assert found["code"] == "needs-convert" and found["fix"].startswith("trtllm-qwen35 convert acme/model ")
