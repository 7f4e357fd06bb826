"""Decodes a video with the host's own reader, so that its `--media_io_kwargs` choose the frames."""

import tempfile
from typing import Any

from tensorrt_llm.inputs.utils import load_video

from .....api.media import MOST_PIXELS, too_much
from .....checkpoint.files import Json, first_line
from .....findings import refusal

_USUAL_FRAMES = 10


def _decoded_pixels(path: str, frames: int) -> float:
    import cv2

    capture = cv2.VideoCapture(path)
    count = frames if frames > 0 else capture.get(cv2.CAP_PROP_FRAME_COUNT)
    pixels = count * capture.get(cv2.CAP_PROP_FRAME_WIDTH) * capture.get(cv2.CAP_PROP_FRAME_HEIGHT)
    capture.release()
    return pixels


def decode_videos(videos: list[bytes], settings: Json) -> list[Any]:
    decoded, pixels = [], 0.0
    for data in videos:
        with tempfile.NamedTemporaryFile(suffix=".mp4") as file:
            file.write(data)
            file.flush()
            pixels += _decoded_pixels(file.name, settings.get("num_frames", _USUAL_FRAMES))
            if pixels > MOST_PIXELS:
                raise too_much(f"{MOST_PIXELS} pixels")
            try:
                decoded.append(load_video(file.name, **settings | {"format": "pil"}))
            except (ValueError, AssertionError) as cause:
                reason = first_line(cause).replace(f" '{file.name}'", "")
                message = f"the video could not be read: {reason}"
                raise refusal("media-invalid", message, "check its file") from cause
    return decoded
