"""Finding tags and stop strings in text that arrives in pieces."""

from collections.abc import Sequence


def first_marker(text: str, markers: Sequence[str]) -> tuple[int, str] | None:
    found = [(text.index(marker), marker) for marker in markers if marker in text]
    return min(found) if found else None


def settled_length(text: str, markers: Sequence[str]) -> int:
    """The length of the text without an ending that more text could turn into one of the markers."""
    length = len(text)
    for marker in markers:
        start = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
        while 0 <= start < length and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        if start >= 0:
            length = min(length, start)
    return length
