"""Finds stop strings, which may span tokens. They end a model's answer, but not its reasoning."""

from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from ggjit.errors import ArgumentError
from ggjit.text.replies.parser import ReplyParser
from ggjit.text.tokenizers.special_tokens import PrefixMatcher


class StopFilter:
    """Passes text on, holding back only what may turn out to begin a stop string."""

    def __init__(self, stops: str | Iterable[str] | None) -> None:
        single = isinstance(stops, str) or not isinstance(stops, Iterable)
        given: list[Any] = [] if stops is None else [stops] if single else list(stops)
        if not all(isinstance(stop, str) and stop for stop in given):
            raise ArgumentError(f"stop takes a string or a list of strings, none of them empty, not {stops!r:.200}")
        self.strings: list[str] = given
        self._stops, self._backwards = PrefixMatcher(given), PrefixMatcher(stop[::-1] for stop in given)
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

    def flush(self) -> str:
        """Returns the text that is held back, and starts afresh."""
        held, self.held, self._held_backwards = self.held, "", ""
        return held

    def names(self, token: str) -> bool:
        """Whether a stop string spells this control token or its beginning. Otherwise matching skips the token."""
        return any(token in stop or (len(stop) > 1 and token.startswith(stop)) for stop in self.strings)


class Span(NamedTuple):
    """A stretch of a reply. Its three texts differ only for a control token."""

    shown: str  # in the completion's text
    parsed: str  # by the reply's parser
    matched: str  # against stop strings

    @classmethod
    def of(cls, text: str) -> "Span":
        return cls(text, text, text)


class StopGate:
    """Passes a reply's spans on, up to the first stop string outside its reasoning.

    The reply's own parser may read only text that has passed, so a second one, `lookahead`, finds the reasoning.
    """

    def __init__(self, stops: StopFilter, lookahead: ReplyParser | None) -> None:
        closing = lookahead.form.thought[1] if lookahead and lookahead.form.thought else None
        self._in_answer = self._filter = stops
        # A stop string that contains the reasoning's closing marker is meant to stop there.
        self._in_reasoning = StopFilter([stop for stop in stops.strings if closing and closing in stop])
        self._lookahead = lookahead if stops.strings else None
        self._unsure: list[Span] = []  # perhaps the marker that opens reasoning
        self._held: deque[Span] = deque()
        self._free = 0  # characters of the held spans that the filter has passed

    @property
    def stopped(self) -> bool:
        return self._filter.stopped

    @property
    def waiting(self) -> str:
        return "".join(span.parsed for span in (*self._held, *self._unsure))

    def push(self, span: Span) -> list[Span]:
        if not self._lookahead:
            return self._match([span], self._in_answer)
        passed = []
        for part in map(Span.of, span.shown) if span.shown else [span]:
            self._lookahead.feed(part.parsed)
            self._unsure.append(part)
            ends_turn = part.matched and not part.parsed  # a control token, other than a marker, ends reasoning
            if self._lookahead.phase != "unsure" or ends_turn:
                reasons = self._lookahead.phase == "reasoning" and not ends_turn
                passed += self._match(self._unsure, self._in_reasoning if reasons else self._in_answer)
                self._unsure = []
        return passed

    def flush(self) -> list[Span]:
        passed = self._match(self._unsure, self._filter)
        return passed + self._take(self._filter.flush())

    def _match(self, spans: list[Span], stops: StopFilter) -> list[Span]:
        if self.stopped:
            return []
        passed = [] if stops is self._filter else self._take(self._filter.flush())
        self._filter = stops
        self._held += spans
        return passed + self._take(stops.push("".join(span.matched for span in spans)))

    def _take(self, text: str) -> list[Span]:
        """The held spans that `text`, which the filter has passed, makes up."""
        passed, held = [], self._held
        self._free += len(text)
        while held and len(held[0].matched) <= self._free:
            self._free -= len(held[0].matched)
            passed.append(held.popleft())
        if self._free and (shown := held[0].shown):
            passed.append(Span.of(shown[: self._free]))
            held[0], self._free = Span.of(shown[self._free :]), 0
        return passed
