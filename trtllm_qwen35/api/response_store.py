"""Finished responses, kept in memory so that `previous_response_id` can go on from one."""

import os
import pickle
import threading
from collections.abc import Sequence
from typing import NamedTuple

from ..checkpoint.files import Json
from .conversation import Message

MOST_BYTES = 128 << 20


class StoredResponse(NamedTuple):
    body: Json
    messages: Sequence[Message]
    """The conversation up to and with the response, but without its `instructions`."""


class ResponseStore:
    """Beyond `MOST_BYTES` the oldest responses are dropped."""

    def __init__(self) -> None:
        self.is_on = not os.environ.get("TRTLLM_RESPONSES_API_DISABLE_STORE")  # This is the host's variable.
        self._pickles: dict[str, bytes] = {}
        self._size, self._lock = 0, threading.RLock()

    def add(self, response: StoredResponse) -> None:
        data = pickle.dumps(response)
        with self._lock:
            self._pickles[response.body["id"]] = data
            self._size += len(data)
            while self._size > MOST_BYTES:
                self.remove(next(iter(self._pickles)))

    def get(self, id_: str) -> StoredResponse | None:
        data = self._pickles.get(id_)
        return pickle.loads(data) if data else None

    def remove(self, id_: str) -> bool:
        with self._lock:
            data = self._pickles.pop(id_, b"")
            self._size -= len(data)
        return bool(data)
