"""Stop strings, which may span tokens."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import Any

from ggjit.errors import ArgumentError


class StopFilter:
    """Passes text on, holding back only what may turn out to begin a stop string."""

    def __init__(self, stops: str | Iterable[str] | None) -> None:
        single = isinstance(stops, str) or not isinstance(stops, Iterable)
        given: list[Any] = [] if stops is None else [stops] if single else list(stops)
        if not all(isinstance(stop, str) and stop for stop in given):
            raise ArgumentError(f"stop takes a string or a list of strings, none of them empty, not {stops!r:.200}")
        # In order, and none beginning with another: only a text's two neighbours in the list can then match it.
        self._stops: list[str] = []
        for stop in sorted(given):
            if not (self._stops and stop.startswith(self._stops[-1])):
                self._stops.append(stop)
        self._starts: list[int] = []  # the places in `held` where a stop may have begun
        self.held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        if not self._stops:
            return text
        stops, starts, old, text = self._stops, list[int](), len(self.held), self.held + text
        for start in (*self._starts, *range(old, len(text))):
            rest = text[start:]
            place = bisect_right(stops, rest)
            if place and rest.startswith(stops[place - 1]):
                self.held, self._starts, self.stopped = "", [], True
                return text[:start]
            if place < len(stops) and stops[place].startswith(rest):
                starts.append(start)
        cut = starts[0] if starts else len(text)
        self.held, self._starts = text[cut:], [start - cut for start in starts]
        return text[:cut]
