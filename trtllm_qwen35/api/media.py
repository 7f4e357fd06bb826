"""Reads the images and video that a request names. By default only the request's own bytes are read."""

import base64
import io
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import httpx

from ..checkpoint.files import first_line
from ..findings import Qwen35Error, refusal, size
from .conversation import Media

DOMAINS_VARIABLE = "TRTLLM_QWEN35_ALLOWED_MEDIA_DOMAINS"
PATH_VARIABLE = "TRTLLM_QWEN35_ALLOWED_LOCAL_MEDIA_PATH"
MOST_BYTES = 64 << 20
"""This limit and the next three apply to all the media of a request together."""
MOST_PIXELS = 1 << 27
MOST_ITEMS = 512
DOWNLOAD_SECONDS = 30
_MOST_REDIRECTS = 5
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


def _refused(message: str, flag: str, variable: str) -> Qwen35Error:
    fix = f"send it as a data: URL, or start the server with {flag} ({variable} for plain trtllm-serve)"
    return refusal("media-refused", message, fix)


def too_much(what: str) -> Qwen35Error:
    message = f"the request's media have more than {what}"
    return refusal("media-invalid", message, "send fewer or smaller ones")


@dataclass(frozen=True)
class MediaPolicy:
    domains: tuple[str, ...] = ()
    """Each is a host name, which may have a port. `*.example.com` stands for every name under that one."""
    folder: Path | None = None

    @classmethod
    def from_environment(cls) -> "MediaPolicy":
        domains = tuple(os.environ.get(DOMAINS_VARIABLE, "").lower().replace(",", " ").split())
        if wrong := [domain for domain in domains if "/" in domain or "*" in domain.removeprefix("*.")]:
            message = f"--allowed_media_domains ({DOMAINS_VARIABLE}) has {wrong[0]!r}, which is no host name"
            raise refusal("option-invalid", message, "write names such as example.com or *.example.com")
        if not (folder := os.environ.get(PATH_VARIABLE)):
            return cls(domains)
        if not Path(folder).expanduser().is_dir():
            message = f"--allowed_local_media_path ({PATH_VARIABLE}) is {folder!r}, which is no folder"
            raise refusal("option-invalid", message, "name the folder that holds the media")
        return cls(domains, Path(folder).expanduser().resolve())

    def require_domain(self, url: httpx.URL) -> None:
        names = (url.host, f"{url.host}:{url.port or (443 if url.scheme == 'https' else 80)}")
        is_allowed = any(
            name == domain or (domain.startswith("*.") and name.endswith(domain[1:]))
            for name in names
            for domain in self.domains
        )
        if not is_allowed or url.scheme not in ("http", "https"):
            message = f"this server fetches no media from {url.host!r:.100}"
            raise _refused(message, "--allowed_media_domains", DOMAINS_VARIABLE)

    def allowed_file(self, path: str) -> Path:
        """A missing file gets the same answer as a forbidden one, so a client can't explore the disk."""
        if self.folder:
            file = Path(os.path.realpath(self.folder / path))
            if file.is_relative_to(self.folder) and file.is_file():
                return file
        message = f"{path!r:.100} is no file in a folder that this server reads media from"
        raise _refused(message, "--allowed_local_media_path", PATH_VARIABLE)


def _is_video_container(data: bytes) -> bool:
    """FFmpeg would also take a playlist, and then open the files and URLs that it names."""
    is_mp4, is_matroska = data[4:8] == b"ftyp", data[:4] == b"\x1a\x45\xdf\xa3"
    return is_mp4 or is_matroska or (data[:4], data[8:12]) == (b"RIFF", b"AVI ")


class _RequestMedia:
    def __init__(self, policy: MediaPolicy) -> None:
        self._policy, self._bytes_left, self._pixels_left = policy, MOST_BYTES, MOST_PIXELS
        self._deadline = time.monotonic() + DOWNLOAD_SECONDS

    def _counted(self, data: bytes) -> bytes:
        self._bytes_left -= len(data)
        if self._bytes_left < 0:
            raise too_much(size(MOST_BYTES))
        return data

    def _seconds_left(self) -> float:
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError(f"the downloads took more than {DOWNLOAD_SECONDS} seconds")
        return seconds

    def _download(self, url: httpx.URL) -> bytes:
        for _ in range(_MOST_REDIRECTS + 1):
            self._policy.require_domain(url)
            headers = {"Accept-Encoding": "identity"}
            with httpx.stream("GET", url, headers=headers, timeout=self._seconds_left()) as response:
                if response.next_request is None:
                    chunks = response.raise_for_status().iter_raw()
                    return b"".join(self._counted(chunk) for chunk in chunks if self._seconds_left())
                url = response.next_request.url
        raise ValueError(f"there were more than {_MOST_REDIRECTS} redirects")

    def _bytes(self, url: str) -> bytes:
        scheme = url[:8].partition(":")[0].lower()
        if scheme == "data":
            return self._counted(base64.b64decode(url.partition(",")[2]))
        if scheme in ("http", "https"):
            return self._download(httpx.URL(url))
        path = unquote(httpx.URL(url).raw_path.decode()) if scheme == "file" else url
        with self._policy.allowed_file(path).open("rb") as file:
            return self._counted(file.read(self._bytes_left + 1))

    def _image(self, data: bytes) -> Any:
        from PIL import Image, ImageOps

        stored = Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS)
        self._pixels_left -= stored.width * stored.height
        if self._pixels_left < 0:
            raise too_much(f"{MOST_PIXELS} pixels")
        image = ImageOps.exif_transpose(stored).convert("RGBA")
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)

    def read(self, item: Media) -> Any:
        try:
            data = self._bytes(item.url)
            if item.kind == "image":
                return self._image(data)
            if not _is_video_container(data):
                raise ValueError("it is no MP4, MOV, WebM, MKV or AVI file")
            return data
        except Qwen35Error:
            raise
        except Exception as cause:  # Each of Pillow's decoders has its own errors.
            message = f"the {item.kind} could not be read: {first_line(cause):.200}"
            fix = "check its URL, or send it in the request, as data:image/png;base64,..."
            raise refusal("media-invalid", message, fix) from cause


def read_media(items: Iterable[Media], policy: MediaPolicy) -> dict[str, list[Any]]:
    """Returns each kind's items in their order. An image is Pillow's, and a video is its file's bytes."""
    items, reader = list(items), _RequestMedia(policy)
    if len(items) > MOST_ITEMS:
        raise too_much(f"{MOST_ITEMS} items")
    media: dict[str, list[Any]] = {}
    for item in items:
        media.setdefault(item.kind, []).append(reader.read(item))
    return media
