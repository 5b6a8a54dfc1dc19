"""The latest responses, in memory, for `previous_response_id` and its kin."""

import json

from ggjit.server.errors import ApiError
from ggjit.server.wire import Json, encoded
from ggjit.system import process

MAX_BYTES, MAX_RESPONSES = 64 << 20, 4096


class ResponseStore:
    """Each response is kept with the whole input that led to it, so it outlives those before it. Thread-safe."""

    def __init__(self) -> None:
        self._kept: dict[str, bytes] = {}  # the least recently used first
        self._nbytes, self._lock = 0, process.lock()

    def put(self, response: Json, items: list[Json]) -> None:
        if len(data := encoded({"response": response, "input": items})) > MAX_BYTES:
            return
        with self._lock:
            self._kept[response["id"]] = data
            self._nbytes += len(data)
            while self._nbytes > MAX_BYTES or len(self._kept) > MAX_RESPONSES:
                self._nbytes -= len(self._kept.pop(next(iter(self._kept))))

    def get(self, name: str, param: str | None = None) -> tuple[Json, list[Json]]:
        """A response and its input. One that is missing is a 404, or a 400 if the field `param` named it."""
        with self._lock:
            if data := self._kept.pop(name, None):
                self._kept[name] = data
        if not data:
            message = f"the response {name!r:.80} was not found: the server keeps only the latest, and none on disk"
            raise ApiError(400 if param else 404, message, param, "previous_response_not_found" if param else None)
        kept = json.loads(data)
        return kept["response"], kept["input"]

    def delete(self, name: str) -> None:
        self.get(name)
        with self._lock:
            self._nbytes -= len(self._kept.pop(name, b""))
