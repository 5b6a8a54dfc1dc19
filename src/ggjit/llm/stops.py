"""Stop strings, which may span tokens."""

from collections.abc import Iterable
from typing import Any

from ggjit.errors import ArgumentError
from ggjit.text.specials import Lexicon


class StopFilter:
    """Passes text on, holding back only what may turn out to begin a stop string."""

    def __init__(self, stops: str | Iterable[str] | None) -> None:
        single = isinstance(stops, str) or not isinstance(stops, Iterable)
        given: list[Any] = [] if stops is None else [stops] if single else list(stops)
        if not all(isinstance(stop, str) and stop for stop in given):
            raise ArgumentError(f"stop takes a string or a list of strings, none of them empty, not {stops!r:.200}")
        self._stops, self._backwards = Lexicon(given), Lexicon(stop[::-1] for stop in given)
        self._lasts = {stop[-1] for stop in given}
        self.held = self._held_backwards = ""
        self.stopped = False

    def push(self, text: str) -> str:
        if not self._lasts:
            return text
        # A stop that is complete ends in the new text, so it is looked for backwards from there.
        whole, backwards = self.held + text, text[::-1] + self._held_backwards
        ends = (back for back in range(len(text)) if backwards[back] in self._lasts)
        if reaches := [back + len(stop) for back in ends if (stop := self._backwards.longest(backwards, back))]:
            self.held, self._held_backwards, self.stopped = "", "", True
            return whole[: -max(reaches)]
        cut = next((at for at in range(len(whole)) if self._stops.continues(whole[at:])), len(whole))
        self.held, self._held_backwards = whole[cut:], backwards[: len(whole) - cut]
        return whole[:cut]
