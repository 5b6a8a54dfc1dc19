"""The streaming parser that splits any family's reply into content, reasoning and tool calls."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ggjit.text.replies.family import REASONING_TAGS, Family
from ggjit.text.replies.reader import Sink, Step
from ggjit.text.replies.reply import CallConstraint, Phase, Reply, ReplyEvent
from ggjit.text.replies.tools import Tools

_LONGEST_SPAN = 2_000  # characters of a line that are searched for backticks


@dataclass(frozen=True)
class ReplyFormat:
    """How a model will write its reply to one prompt."""

    family: Family
    tokens: Mapping[str, int] = field(default_factory=dict)  # the markers that a grammar names as tokens
    controls: Mapping[int, str] = field(default_factory=dict)  # those that are control tokens, which decode to nothing
    thought: tuple[str, str] | None = REASONING_TAGS[0]  # the markers around reasoning
    reasons: bool = False  # the reply may begin with reasoning
    opened: bool = False  # the prompt ends inside reasoning
    interruptions: tuple[str, ...] = ()  # beginnings of calls that end unclosed reasoning
    gap: str = ""  # what the model would write between reasoning that the prompt opened and its answer
    exact: bool = False  # the content follows a grammar, so any white space after `gap` belongs to it
    prefill: str | None = None  # the reply goes on from this text: reasoning if that is `opened`, and else content


class ReplyParser:
    """Nothing is taken for a call unless it names one of `tools`. Without `parallel` the first call ends the reply."""

    def __init__(
        self, form: ReplyFormat, tools: Tools, parallel: bool = True, enforcer: CallConstraint | None = None
    ) -> None:
        self.form, self.enforcer = form, enforcer
        self._reply = reply = Reply(tools, parallel, enforcer)
        begun = None
        if form.prefill is not None:
            reply.resume(begun := "reasoning" if form.opened else "content", form.prefill)
        self._steps = form.family.channels(reply, begun) if form.family.channels else _read(reply, form)
        unused = () if tools or form.family.channels else form.family.markers
        # The text to feed for each control token that matters.
        self.markers = {token: text for token, text in form.controls.items() if text not in unused}
        self.done = False  # nothing further would be read

    @property
    def phase(self) -> Phase:
        return self._reply.phase

    def feed(self, text: str, ahead: str = "") -> list[ReplyEvent]:
        """`ahead` is what the model has written after `text`, which may yet turn out to be a stop string."""
        reply = self._reply
        reply.text += text
        reply.ahead = ahead
        self.done = next(self._steps, True) is True
        pieces, reply.pieces = reply.pieces, []
        return pieces

    def finish(self, cut: bool = False) -> list[ReplyEvent]:
        """What was held back. `cut` says that the text ran out of room, so a call that has begun stays a call."""
        self._reply.ended, self._reply.cut = True, cut
        next(self._steps, None)
        self._reply.end_content()
        return self.feed("")


def _read(reply: Reply, form: ReplyFormat) -> Step[None]:
    if form.thought and (form.opened or form.prefill is None):
        yield from _reasoning(reply, form, *form.thought)
    reply.phase = "answer"
    openers = form.family.openers if reply.tools else {}
    while opener := (yield from reply.until(tuple(openers), reply.content)):
        start = reply.at - len(opener)
        if reply.code.open:
            reply.content(opener)
            continue
        reply.hold_call(opener)
        if (yield from reply.try_call(openers[opener](reply), start)):
            if reply.done:
                return
            reply.paragraph("content")
            yield from reply.space()


def _reasoning(reply: Reply, form: ReplyFormat, opening: str, closing: str) -> Step[None]:
    """Reads the reasoning, if the reply begins with any, and the white space after it."""
    found = ""
    if form.opened:
        reply.phase = "reasoning"
    elif not form.reasons and (yield from reply.peek()).isspace():
        reply.phase = "answer"  # most likely, and a stop string of white space need not wait for the next token
    if form.prefill is None:
        yield from reply.space()
        found = yield from reply.accept(opening, closing)
    if not found and not form.opened:
        reply.at = 0
        return
    reply.phase = "reasoning"
    if found != closing:
        end = yield from _until_bare(reply, (closing, *(form.interruptions if reply.tools else ())), reply.reasoning)
        if end not in ("", closing):
            reply.at -= len(end)
            yield from _call_in_reasoning(reply, form, closing)
        elif end:
            reply.end_reasoning()
    yield from reply.accept(form.gap) if form.exact else reply.space()


def _until_bare(reply: Reply, markers: tuple[str, ...], sink: Sink) -> Step[str]:
    """`reply.until`, which goes on past a marker that ends a code span: the model is writing about it."""
    while end := (yield from reply.until(markers, sink)):
        line = reply.text[max(reply.at - _LONGEST_SPAN, 0) : reply.at].rpartition("\n")[2]
        if line.count("`") % 2 == 0 or (yield from reply.peek()) != "`":
            break
        sink(end)
    return end


def _call_in_reasoning(reply: Reply, form: ReplyFormat, closing: str) -> Step[None]:
    """Reads on from a call that began inside reasoning. If the reasoning is closed later, the call was only a draft.

    If the model ends its turn without closing the reasoning, its last run of calls is real.
    """
    start, parts = reply.at, list[str]()
    closed = yield from _until_bare(reply, (closing,), parts.append)
    text = "".join(parts)
    if not closed and not reply.cut:
        tail = re.escape(form.family.tail.rpartition("\n")[2])
        calls = re.finditer(rf"({tail}\s*)?(?:{'|'.join(map(re.escape, form.interruptions))})", text)
        text = text[: max(call.start() for call in calls if not call[1])]
        reply.at, reply.hit_end = start + len(text), False
    reply.reasoning(text)
    if closed:
        reply.end_reasoning()
