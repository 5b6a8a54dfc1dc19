"""Tracks Markdown's code spans and blocks, in which a tool call is only an example."""

FENCE = 3  # backticks


class CodeTracker:
    """Takes text in pieces of any size. A span ends with its line, so a stray backtick hides little."""

    def __init__(self) -> None:
        self._opening = self._run = 0  # backticks: those that opened the code, and those just read
        self._line_begun = False

    @property
    def open(self) -> bool:
        """Whether a marker that came next would be in code."""
        return self._opening_before("<") > 0

    def feed(self, text: str) -> None:
        for char in text:
            if char == "`":
                self._run += 1
                continue
            self._opening = self._opening_before(char)
            self._line_begun = char != "\n" and (self._line_begun or self._run > 0 or not char.isspace())
            self._run = 0
            if char == "\n" and self._opening < FENCE:
                self._opening = 0

    def _opening_before(self, char: str) -> int:
        if self._opening:
            return 0 if self._run == self._opening or self._run > self._opening >= FENCE else self._opening
        return 0 if char == " " and self._line_begun else self._run  # prose about backticks opens nothing
