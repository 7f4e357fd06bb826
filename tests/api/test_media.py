"""Where a request's media may come from. Every URL here names a mock of the test's own."""

import base64
import http.server
import io
import threading

import pytest
from PIL import Image

from tests.api.support import Dictated, post, serving
from trtllm_qwen35 import Qwen35Error
from trtllm_qwen35.api import media
from trtllm_qwen35.api.conversation import Media
from trtllm_qwen35.api.media import DOMAINS_VARIABLE, PATH_VARIABLE, MediaPolicy, read_media
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL


def png():
    Image.new("RGB", (8, 4), "red").save(data := io.BytesIO(), "PNG")
    return data.getvalue()


class Mock(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        target = self.path.partition("?to=")[2] or (self.path if self.path == "/circle" else "")
        self.send_response(302 if target else 200)
        self.send_header("Location", target)
        self.end_headers()
        self.wfile.write(png())

    def log_message(self, *args):
        pass


@pytest.fixture
def mocks(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    servers = [http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mock) for _ in range(2)]
    for server in servers:
        server.paths, server.name = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


def size_of(url, policy):
    return read_media([Media("image", url)], policy)["image"][0].size


def refusal_of(url, policy):
    with pytest.raises(Qwen35Error) as refused:
        size_of(url, policy)
    return str(refused.value)


def test_by_default_a_server_reads_only_data_urls(mocks, tmp_path):
    (tmp_path / "a.png").write_bytes(png())
    with serving(EXAMPLE_MODEL, engine := Dictated(EXAMPLE_MODEL)) as server:

        def ask(url):
            content = [{"type": "image_url", "image_url": {"url": url}}]
            return post(server, "chat/completions", messages=[{"role": "user", "content": content}])

        assert ask("data:image/png;base64," + base64.b64encode(png()).decode()).status_code == 200
        assert engine.media["image"][0].size == (8, 4)
        for url, flag in (
            (f"http://{mocks[0].name}/a.png", "--allowed_media_domains"),
            (str(tmp_path / "a.png"), "--allowed_local_media_path"),
            ((tmp_path / "a.png").as_uri(), PATH_VARIABLE),
        ):
            response = ask(url)
            assert response.status_code == 400 and flag in response.text
    assert not mocks[0].paths


def test_redirects_stay_on_allowed_hosts(mocks, monkeypatch):
    allowed, other = mocks
    monkeypatch.setenv(DOMAINS_VARIABLE, f"example.invalid, {allowed.name}")
    policy = MediaPolicy.from_environment()
    assert size_of(f"http://{allowed.name}/?to=/a.png", policy) == (8, 4)
    for url in (f"http://{allowed.name}/?to=http://{other.name}/", f"http://{allowed.name}@{other.name}/"):
        assert "--allowed_media_domains" in refusal_of(url, policy)
    assert "redirects" in refusal_of(f"http://{allowed.name}/circle", policy)
    assert not other.paths


def test_links_stay_in_the_allowed_folder(tmp_path, monkeypatch):
    inside, outside = tmp_path / "media", tmp_path / "media2"
    for folder in (inside, outside):
        folder.mkdir()
        (folder / "a b.png").write_bytes(png())
    (inside / "link.png").symlink_to(outside / "a b.png")
    monkeypatch.setenv(PATH_VARIABLE, str(inside))
    policy = MediaPolicy.from_environment()
    assert (
        size_of((inside / "a b.png").as_uri(), policy) == size_of(str(inside / "a b.png"), policy) == (8, 4)
    )
    for path in (
        inside / "link.png",
        outside / "a b.png",
        inside / "../media2/a b.png",
        inside / "missing",
        inside,
    ):
        assert "--allowed_local_media_path" in refusal_of(str(path), policy)


@pytest.mark.parametrize(("limit", "value"), [("MOST_BYTES", 50), ("MOST_PIXELS", 31), ("MOST_ITEMS", 0)])
def test_sizes_are_bounded(mocks, monkeypatch, limit, value):
    monkeypatch.setattr(media, limit, value)
    assert f"more than {value}" in refusal_of(f"http://{mocks[0].name}/", MediaPolicy((mocks[0].name,)))


def test_a_playlist_is_no_video():
    playlist = base64.b64encode(b"#EXTM3U\n#EXTINF:1,\nclip.mp4\n").decode()
    with pytest.raises(Qwen35Error, match="no MP4"):
        read_media([Media("video", f"data:video/mp4;base64,{playlist}")], MediaPolicy())


@pytest.mark.parametrize(
    ("variable", "value"), [(DOMAINS_VARIABLE, "https://a.invalid/"), (PATH_VARIABLE, "missing")]
)
def test_a_wrong_setting_is_refused(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(Qwen35Error, match=variable):
        MediaPolicy.from_environment()
