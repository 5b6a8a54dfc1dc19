"""Stop strings, which may span tokens."""

from collections.abc import Iterable
from typing import Any

from ggjit.errors import ArgumentError


class StopFilter:
    """Passes text on, holding back only what may turn out to begin a stop string."""

    def __init__(self, stops: str | Iterable[str] | None) -> None:
        single = isinstance(stops, str) or not isinstance(stops, Iterable)
        self._stops: list[Any] = [] if stops is None else [stops] if single else list(stops)
        if not all(isinstance(stop, str) and stop for stop in self._stops):
            raise ArgumentError(f"stop takes a string or a list of strings, none of them empty, not {stops!r}")
        self.held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        text = self.held + text
        found = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.held, self.stopped = "", True
            return text[: min(found)]
        begun = (size for stop in self._stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        cut = len(text) - max(begun, default=0)
        self.held = text[cut:]
        return text[:cut]
