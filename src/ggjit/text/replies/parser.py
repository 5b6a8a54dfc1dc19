"""One streaming parser for every family: text goes in, and pieces of content, reasoning and calls come out."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ggjit.text.replies.family import THOUGHTS, Family
from ggjit.text.replies.reader import Step
from ggjit.text.replies.reply import Piece, Reply
from ggjit.text.replies.tools import Tools


@dataclass(frozen=True)
class Format:
    """How a model will write its reply to one prompt."""

    family: Family
    tokens: Mapping[str, int] = field(default_factory=dict)  # the markers that a grammar names as tokens
    hidden: Mapping[int, str] = field(default_factory=dict)  # those that are control tokens, which decode to nothing
    thought: tuple[str, str] | None = THOUGHTS[0]  # the markers around reasoning
    reasons: bool = False  # the model is one that may begin with reasoning here
    opened: bool = False  # the prompt has begun the reasoning
    interruptions: tuple[str, ...] = ()  # the family's
    gap: str = ""  # what the model would write between reasoning that the prompt opened and its answer
    exact: bool = False  # the content follows a grammar, so any white space after `gap` belongs to it
    prefill: str | None = None  # the reply goes on from this text: reasoning if that is `opened`, and else content


class ReplyParser:
    """Nothing is taken for a call unless it names one of `tools`. Without `parallel` the first call ends the reply."""

    def __init__(self, form: Format, tools: Tools, parallel: bool = True) -> None:
        self._reply = reply = Reply(tools, parallel)
        self._steps = form.family.channels(reply) if form.family.channels else _read(reply, form)
        unused = () if tools or form.family.channels else form.family.markers
        # The text to feed for each control token that matters.
        self.markers = {token: text for token, text in form.hidden.items() if text not in unused}
        self.done = False  # nothing further would be read

    def feed(self, text: str) -> list[Piece]:
        reply = self._reply
        reply.text += text
        self.done = next(self._steps, True) is True
        pieces, reply.pieces = reply.pieces, []
        return pieces

    def finish(self, cut: bool = False) -> list[Piece]:
        """What was held back. `cut` says that the text ran out of room, so a call that has begun stays a call."""
        self._reply.ended, self._reply.cut = True, cut
        next(self._steps, None)
        self._reply.end_content()
        return self.feed("")


def _read(reply: Reply, form: Format) -> Step[None]:
    if form.thought:
        opening, closing = form.thought
        yield from reply.space()
        found = yield from reply.accept(opening, closing)
        if found == opening or (form.opened and not found):
            end = yield from reply.until((closing, *(form.interruptions if reply.tools else ())), reply.reasoning)
            reply.at -= len(end) if end != closing else 0
        if form.exact:
            yield from reply.accept(form.gap)
        elif found or form.opened:
            yield from reply.space()
        else:
            reply.at = 0
    openers = form.family.openers if reply.tools else {}
    while opener := (yield from reply.until(tuple(openers), reply.content)):
        start = reply.at - len(opener)
        if reply.code.open:
            reply.content(opener)
        elif (yield from reply.attempt(openers[opener](reply), start)):
            if reply.done:
                return
            reply.paragraph("content")
            yield from reply.space()
