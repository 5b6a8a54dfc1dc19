"""The streaming parser that splits any family's reply into content, reasoning and tool calls."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ggjit.text.replies import harmony
from ggjit.text.replies.calls import read_calls
from ggjit.text.replies.family import END, MARKER, NAME, Family, pieces
from ggjit.text.replies.reader import Sink, Step
from ggjit.text.replies.reply import CallConstraint, Phase, Reply, ReplyEvent
from ggjit.text.replies.tools import Tools

_LONGEST_SPAN = 2_000  # characters of a line that are searched for backticks
_REREAD = 32  # characters of a false start in which a call may yet begin; to read more again would be quadratic


@dataclass(frozen=True)
class ReplyFormat:
    """How a model will write its reply to one prompt."""

    family: Family
    tokens: Mapping[str, int] = field(default_factory=dict)  # the markers that a grammar names as tokens
    controls: Mapping[int, str] = field(default_factory=dict)  # those that are control tokens, which decode to nothing
    thought: tuple[str, str] | None = None  # the markers around reasoning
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
        family = form.family
        self._steps = harmony.read_messages(reply, begun) if family.channels else _read(reply, form)
        plain = END.join([*family.thought, *family.openings, *family.closings])
        # The text to feed for each control token that matters.
        self.markers = {token: it for token, it in form.controls.items() if tools or family.channels or it in plain}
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
        events, reply.pieces = reply.pieces, []
        return events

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
    family = form.family
    syntaxes = (*family.calls, *family.variants) if reply.tools else ()
    by_opener = {it.opener: [each for each in syntaxes if each.opener == it.opener] for it in syntaxes}
    by_opener.pop(NAME, None)  # a call that begins with its name can only begin the reply
    closers = {pieces(it)[0] for it in family.closings}
    openers = tuple(sorted({*by_opener, *closers}, key=len, reverse=True))
    if form.prefill is None:
        first = [it for it in syntaxes if it.opener in (NAME, *(pieces(each)[0] for each in family.openings))]
        yield from _after_calls(reply, family) if (yield from read_calls(reply, first)) else _opening(reply, family)
    while not reply.done and (opener := (yield from reply.until(openers, reply.content))):
        start = reply.at - len(opener)
        if opener in by_opener and not reply.code.open and not (opener in "{[" and reply.in_json_object):
            if opener == family.trigger:
                reply.hold_call()
            reply.at = start
            if (yield from read_calls(reply, by_opener[opener])):
                yield from _after_calls(reply, family)
                continue
            reply.drop_hold()
            if reply.at > start:
                continue
        reply.at = start
        if opener not in closers or not (yield from _closing(reply, family)):
            reply.at = reply.reached if reply.reached > start + _REREAD else start + len(opener)
            reply.content(reply.text[start : reply.at])


def _after_calls(reply: Reply, family: Family) -> Step[None]:
    if not reply.done:
        reply.paragraph("content")
        yield from reply.space()
        yield from _opening(reply, family)


def _opening(reply: Reply, family: Family) -> Step[bool]:
    """Reads what the template writes before content, if that comes next."""
    start = reply.at
    if family.openings:
        yield from reply.space()
        if (yield from reply.accept(*family.openings)):
            return True
    reply.at = start
    return False


def _closing(reply: Reply, family: Family) -> Step[bool]:
    """Reads what the template writes after content, if the reply ends there or more content opens."""
    start = reply.at
    for closing in family.closings:
        if (yield from reply.attempt(reply.match(closing, partly=bool(MARKER.match(closing))))) is not None:
            if (yield from _opening(reply, family)):
                reply.paragraph("content")
                return True
            if (yield from reply.attempt(reply.match(END, partly=True))) is not None:
                return True
        reply.at = start
    return False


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
        syntax = form.family.calls[0]
        joint = r"\s*".join(map(re.escape, pieces(syntax.tail)[-1:] + pieces(syntax.between or ""))) or "(?!)"
        calls = re.finditer(rf"({joint}\s*)?(?:{'|'.join(map(re.escape, form.interruptions))})", text)
        text = text[: max(call.start() for call in calls if not call[1])]
        reply.at, reply.hit_end = start + len(text), False
    reply.reasoning(text)
    if closed:
        reply.end_reasoning()
